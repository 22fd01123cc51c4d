{{- $name := include "shardline.name" . }}
{{- $labels := merge (include "shardline.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shardline.selector" . | nindent 6 }}
      app.kubernetes.io/component: api
  endpoints:
    - port: http
      interval: 15s
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_shardline_pool], targetLabel: pool}
      {{- if and .Values.auth.requireApiKey (not .Values.monitoring.publicMetrics) }}
      {{- if contains "," (include "shardline.secretData" . | fromYaml | dig "api-key" "" | b64dec) }}
      {{- fail "Prometheus cannot send a list of API keys. Set monitoring.publicMetrics." }}
      {{- end }}
      authorization:
        credentials: {name: {{ include "shardline.secretName" . | quote }}, key: api-key}
      {{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
{{- /* The plain rules watch the job "shardline". Here they watch this release, whose job is its Service. */}}
{{- $scope := printf `job="%s", namespace="%s"` $name .Release.Namespace }}
{{- $rules := .Files.Get "alerts/shardline.yaml" | fromYaml }}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set . "expr" (replace `job="shardline"` $scope .expr) }}
{{- $_ = mergeOverwrite .labels (dict "job" $name "namespace" $.Release.Namespace) }}
{{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboards }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard-{{ base $path | trimSuffix ".json" }}
  labels:
    {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  shardline-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
