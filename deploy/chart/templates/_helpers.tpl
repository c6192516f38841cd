{{- define "hearth.name" -}}
{{ contains "hearth" .Release.Name | ternary .Release.Name (printf "%s-hearth" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "hearth.labels" -}}
app.kubernetes.io/name: hearth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hearth.metadata" -}}
name: {{ include "hearth.name" . }}
labels: {{- include "hearth.labels" . | nindent 2 }}
{{- end }}

{{- define "hearth.secret" -}}
{{ .Values.existingSecret | default (include "hearth.name" .) }}
{{- end }}
