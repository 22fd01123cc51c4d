apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
    app.kubernetes.io/component: api
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector:
    {{- include "shardline.selector" . | nindent 4 }}
    shardline/rank: "0"
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      appProtocol: http
