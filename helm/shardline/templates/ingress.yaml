{{- with .Values.ingress }}
{{- if .enabled }}
{{- /* A reply that is not streamed is silent until it is whole. A draining pod answers 503 before any work. */}}
{{- $settings := dict
  "proxy-buffering" "off"
  "proxy-body-size" "16m"
  "proxy-read-timeout" "3600"
  "proxy-next-upstream" "error timeout http_503 non_idempotent"
  "proxy-next-upstream-timeout" "30"
}}
{{- with .affinityHeaders }}
{{- $_ := set $settings "upstream-hash-by" (printf "$http_%s" (join "$http_" . | lower | replace "-" "_")) }}
{{- end }}
{{- $annotations := dict }}
{{- range $name, $value := $settings }}
{{- $_ := set $annotations (printf "nginx.ingress.kubernetes.io/%s" $name) $value }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "shardline.name" $ }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
  annotations:
    {{- mergeOverwrite $annotations .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ required "ingress.enabled needs ingress.host." .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "shardline.name" $ }}
                port: {name: http}
{{- end }}
{{- end }}
