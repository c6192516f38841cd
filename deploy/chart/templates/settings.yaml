apiVersion: v1
kind: ConfigMap
metadata: {{- include "hearth.metadata" . | nindent 2 }}
data:
  server.toml: {{ .Values.settings | quote }}
{{- if not .Values.existingSecret }}
{{- with .Values.secrets }}
{{- if not (regexMatch "^[0-9a-fA-F]{64}$" (toString .masterKey)) }}
{{- fail "set `existingSecret`, or `secrets.masterKey` to the output of: openssl rand -hex 32" }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "hearth.metadata" $ | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
stringData:
  database: {{ required "set `secrets.database` to a postgres:// URL" .database | quote }}
  {{- if .databaseCa }}
  database-ca: {{ .databaseCa | quote }}
  {{- end }}
  master-key: {{ .masterKey | quote }}
  {{- if .awsAccessKeyId }}
  aws-access-key-id: {{ .awsAccessKeyId | quote }}
  aws-secret-access-key: {{ required "set `secrets.awsSecretAccessKey` too" .awsSecretAccessKey | quote }}
  {{- end }}
{{- end }}
{{- end }}
