apiVersion: v1
kind: Service
metadata: {{- include "hearth.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
  selector: {{- include "hearth.labels" . | nindent 4 }}
