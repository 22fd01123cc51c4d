{{/* Each entry is the given value, or else the installed one, or else random. */}}
{{- define "shardline.secretData" -}}
{{- if not .Values.auth.existingSecret }}
  {{- /* Drawn once for all templates, so that the pods' checksum is that of the Secret. */}}
  {{- if not (hasKey .Release "secretData") }}
    {{- $installed := (lookup "v1" "Secret" .Release.Namespace (include "shardline.name" .)).data | default dict }}
    {{- $given := dict "api-key" (b64enc .Values.auth.apiKey) "hub-token" (b64enc .Values.auth.hubToken) }}
    {{- $data := dict "api-key" (randAlphaNum 40 | b64enc) "ray-token" (randAlphaNum 64 | b64enc) }}
    {{- range $source := list $installed $given }}
      {{- range $key, $value := $source }}
        {{- if $value }}
          {{- $_ := set $data $key $value }}
        {{- end }}
      {{- end }}
    {{- end }}
    {{- $_ := set .Release "secretData" $data }}
  {{- end }}
  {{- toYaml .Release.secretData }}
{{- end }}
{{- end }}
