{{- /*
A pool over several nodes has one StatefulSet for each rank. The pods with the same index form a
group: one Ray cluster and one server. A rollout therefore goes through the groups one by one.
*/}}
{{- range $pool := include "shardline.pools" . | fromJsonArray }}
{{- if gt (int .nodes) 1 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "shardline.poolSelector" (merge (dict "root" $) .) | nindent 4 }}
{{- range $rank := until (int .nodes) }}
{{- $pod := merge (dict "root" $ "rank" $rank) $pool }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $pool.name }}{{ if $rank }}-rank{{ $rank }}{{ end }}
  labels:
    {{- include "shardline.labels" $ | nindent 4 }}
spec:
  replicas: {{ $pool.replicas }}
  serviceName: {{ $pool.name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "shardline.podSelector" $pod | nindent 6 }}
  template:
    {{- include "shardline.pod" $pod | nindent 4 }}
{{- end }}
{{- end }}
{{- end }}
