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
{{- $routed := include "shardline.routed" $ }}
{{- if and .affinityHeaders (not $routed) }}
{{- /* Keys spread what has no such header. A retry has another $upstream_status, and so draws a pod anew. */}}
{{- $headers := concat .affinityHeaders (list "Authorization" "X-Api-Key") | uniq | join "$http_" | lower | replace "-" "_" }}
{{- $_ := set $settings "upstream-hash-by" (printf "$http_%s$upstream_status" $headers) }}
{{- $_ = set $settings "proxy-next-upstream-tries" "10" }}
{{- else }}
{{- $_ := set $settings "load-balance" "ewma" }}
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
                name: {{ include "shardline.name" $ }}{{ if $routed }}-ingress-router{{ end }}
                port: {name: http}
{{- end }}
{{- end }}
