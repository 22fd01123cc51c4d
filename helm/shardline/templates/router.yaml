{{- if include "shardline.routed" . }}
{{- $name := printf "%s-ingress-router" (include "shardline.name" .) }}
{{- $router := .Values.ingress.router }}
{{- $selector := printf "%s\napp.kubernetes.io/component: router" (include "shardline.selector" .) }}
{{- $config := include "shardline.routerConfig" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
data:
  haproxy.cfg: {{ toJson $config }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      # The image's stop signal lets running replies finish.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- pick $router "nodeSelector" "tolerations" | toYaml | nindent 6 }}
      containers:
        - name: haproxy
          image: {{ quote $router.image }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            {{- toYaml $router.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
---
# Lists each server from its start, so that the routers' own checks decide when it gets requests.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "shardline.name" . }}-ingress-servers
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "shardline.selector" . | nindent 4 }}
    shardline/rank: "0"
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
