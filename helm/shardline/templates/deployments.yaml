{{- range include "shardline.pools" . | fromJsonArray }}
{{- if eq (int .nodes) 1 }}
{{- $pool := merge (dict "root" $ "rank" 0) . }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
spec:
  {{- if not .autoscaling }}
  replicas: {{ .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds $.Values.drainSeconds 600 }}
  strategy:
    {{- if .strategy }}
    {{- toYaml .strategy | nindent 4 }}
    {{- else if int .gpus }}
    # A further pod would wait for ever where no GPU is spare.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "shardline.podSelector" $pool | nindent 6 }}
  template:
    {{- include "shardline.pod" $pool | nindent 4 }}
{{- if .autoscaling }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .name }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .name }}}
  minReplicas: {{ .replicas }}
  maxReplicas: {{ .autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: shardline_requests_queued
        target:
          type: AverageValue
          averageValue: {{ .autoscaling.queuedPerPod | default 4 | quote }}
  behavior:
    # A pool that just keeps up has no queue either, so it shrinks slowly.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
{{- end }}
{{- end }}
{{- end }}
