{{- with include "shardline.secretData" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "shardline.name" $ }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
data:
  {{- . | nindent 2 }}
{{- end }}
