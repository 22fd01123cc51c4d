{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardline.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8080, protocol: TCP}
{{- range $pool := include "shardline.pools" . | fromJsonArray }}
{{- if gt (int .nodes) 1 }}
{{- range $index := until (int .replicas) }}
{{- $group := include "shardline.poolSelector" (merge (dict "root" $) $pool) | fromYaml }}
{{- $_ := set $group "apps.kubernetes.io/pod-index" (toString $index) }}
---
# Ray, the stages and NCCL listen on random ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $pool.name }}-{{ $index }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml $group | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- toYaml $group | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
