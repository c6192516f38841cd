{{- if .Values.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "hearth.metadata" . | nindent 2 }}
spec:
  podMetricsEndpoints: [{ port: admin }]
  selector:
    matchLabels: {{- include "hearth.labels" . | nindent 6 }}
{{- end }}
{{- with .Values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "hearth.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "hearth.name" $ }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    {{- range $metric, $target := dict "hearth_memory_used_bytes" .memoryUsed "hearth_pool_queued_requests" .queuedRequests }}
    - type: Pods
      pods:
        metric: { name: {{ $metric }} }
        target: { type: AverageValue, averageValue: {{ $target | quote }} }
    {{- end }}
  # Each pod that goes moves its sessions to the rest.
  behavior:
    scaleDown:
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
{{- end }}
{{- end }}
