{{/* What all containers share. One that `computes` runs the stages, and one that `serves` has the key. */}}
{{- define "shardline.container" -}}
{{- $values := .root.Values }}
{{- $secret := include "shardline.secretName" .root }}
{{- $gpus := ternary (int .gpus) 0 .computes -}}
image: {{ printf "%s:%s-%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) .variant | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
command: [shardline]
env:
  {{- if not $gpus }}
  - name: NVIDIA_VISIBLE_DEVICES
    value: void
  {{- end }}
  {{- if and .serves $values.auth.requireApiKey }}
  - name: LLAMA_API_KEY
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: api-key}
  {{- end }}
  - name: HF_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: hub-token, optional: true}
  {{- if gt (int .nodes) 1 }}
  - name: RAY_AUTH_TOKEN
    valueFrom:
      secretKeyRef: {name: {{ quote $secret }}, key: ray-token}
  - name: POD_IP
    valueFrom:
      fieldRef: {fieldPath: status.podIP}
  {{- end }}
  {{- if .rank }}
  - name: GROUP
    valueFrom:
      fieldRef:
        fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
  - name: HEAD
    value: {{ .name }}-$(GROUP).{{ .name }}.{{ .root.Release.Namespace }}.svc
  {{- end }}
  {{- with .env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- if .computes }}
  {{- $resources := deepCopy .resources }}
  {{- if $gpus }}
  {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}
  {{- end }}
  {{- toYaml $resources | nindent 2 }}
  {{- else }}
  requests: {cpu: 1, memory: 1Gi}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: shm, mountPath: /dev/shm}
  - {name: cache, mountPath: /cache}
  {{- if $values.model.volume }}
  - {name: model, mountPath: /models, readOnly: true}
  {{- end }}
  {{- if and .serves (include "shardline.presets" .root) }}
  - {name: presets, mountPath: /presets, readOnly: true}
  {{- end }}
{{- end }}

{{- define "shardline.modelArgs" -}}
{{- with .Values.model }}
{{- if include "shardline.several" $ }}
{{- else if .volume -}}
- {{ required "model.volume needs model.file, the GGUF file in it." .file | printf "--model=/models/%s" | include "shardline.literal" }}
{{- else -}}
- {{ required "Set model.hub or model.volume." .hub | printf "--hf-repo=%s" | include "shardline.literal" }}
{{- with .file }}
- {{ printf "--hf-file=%s" . | include "shardline.literal" }}
{{- end }}
{{- end }}
{{- if eq (.projector | default "") "none" }}
- --no-mmproj
{{- else if and .projector (include "shardline.several" $) }}
{{- fail "model.projector is for one model. With several, put it beside its model, or give a preset `mmproj`." }}
{{- else if .projector }}
{{- if not .volume }}{{ fail "model.projector is a file in model.volume, which is not set." }}{{ end }}
- {{ printf "--mmproj=/models/%s" .projector | include "shardline.literal" }}
{{- end }}
{{- end }}
{{- end }}

{{/* An argument as it was written. Kubernetes would expand $(NAME), and Helm print 1048576 as 1.048576e+06. */}}
{{- define "shardline.literal" -}}
{{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | toJson }}
{{- end }}

{{- define "shardline.patience" -}}
periodSeconds: 2
timeoutSeconds: 2
failureThreshold: {{ div .Values.startupSeconds 2 }}
{{- end }}
