{{- define "shardline.name" -}}
{{ ternary .Release.Name (printf "%s-shardline" .Release.Name) (contains "shardline" .Release.Name) }}
{{- end }}

{{- define "shardline.secretName" -}}
{{ .Values.auth.existingSecret | default (include "shardline.name" .) }}
{{- end }}

{{- define "shardline.selector" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardline.labels" -}}
{{ include "shardline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a pool. */}}
{{- define "shardline.poolSelector" -}}
{{ include "shardline.selector" .root }}
shardline/pool: {{ .key | quote }}
{{- end }}
