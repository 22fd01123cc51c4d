{{/*
"true" if HAProxy stands between the Ingress and the servers.

ingress-nginx can hash headers or follow the load, but cannot choose between the two for each
request, and other controllers can do less. An Ingress that is running without it stays so, since
its cluster may not have the image.
*/}}
{{- define "shardline.routed" -}}
{{- $ingress := .Values.ingress }}
{{- $router := $ingress.router | default (dict "enabled" false) }}
{{- if and $ingress.enabled $ingress.affinityHeaders }}
  {{- $name := include "shardline.name" . }}
  {{- if kindIs "bool" $router.enabled }}
    {{- ternary "true" "" $router.enabled }}
  {{- else }}
    {{- $running := lookup "networking.k8s.io/v1" "Ingress" .Release.Namespace $name }}
    {{- if or (not $running) (contains (printf "%s-ingress-router" $name) (toJson $running.spec)) }}true{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "shardline.routerConfig" -}}
{{- $name := include "shardline.name" . }}
{{- $ingress := .Values.ingress -}}
global
    log stdout format raw local0 notice
    maxconn 2048
    # Only a request that fits in one buffer can be sent again.
    tune.bufsize 1048576

resolvers cluster
    parse-resolv-conf
    accepted_payload_size 8192
    hold valid 2s

defaults
    mode http
    log global
    option abortonclose
    timeout connect 2s
    timeout http-request 60s
    timeout client 10m
    timeout server 1h
    timeout http-keep-alive 120s
    retry-on conn-failure empty-response 503
    retries 3
    option redispatch 1
    option httpchk GET /health

frontend clients
    bind "${POD_IP}:8080"
    option http-buffer-request
    http-request set-var-fmt(txn.conversation) {{ range $ingress.affinityHeaders }}%[req.fhdr({{ . }})]{{ end }}
    use_backend conversations if { var(txn.conversation) -m len gt 0 }
    default_backend others
{{ range $backend := list "conversations" "others" }}
backend {{ $backend }}
    {{- if eq $backend "others" }}
    balance leastconn
    {{- else }}
    balance hash var(txn.conversation),sha1
    hash-type consistent
    # Each router numbers the pods in its own order, and all must choose alike.
    .if version_atleast(3.0)
    default-server hash-key addr-port
    .endif
    {{- end }}
    server-template pod 64 {{ $name }}-ingress-servers.{{ $.Release.Namespace }}.svc.{{ $ingress.router.clusterDomain }}:8080 check inter 1s fall 2 rise 1 resolvers cluster init-addr none
    # For pods that DNS does not list yet.
    server service {{ $name }}:{{ $.Values.service.port }} backup init-addr libc,none
{{ end }}
{{- end }}
