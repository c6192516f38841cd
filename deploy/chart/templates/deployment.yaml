apiVersion: v1
kind: ServiceAccount
metadata: {{- include "hearth.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hearth.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  # A new host is up before an old one goes, so sessions always have somewhere to move.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "hearth.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hearth.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8081"
    spec:
      serviceAccountName: {{ include "hearth.name" . }}
      # They would begin with HEARTH_, as settings do.
      enableServiceLinks: false
      # SIGTERM drains, so no preStop hook is needed.
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "hearth.labels" . | nindent 14 }}
      containers:
        - name: hearth
          image: {{ required "set `image` to one built from deploy/Dockerfile" .Values.image | quote }}
          command: [hearth]
          args: [serve, --config, /etc/hearth/settings/server.toml, --listen, "0.0.0.0:8080", --admin-listen, "0.0.0.0:8081"]
          # Sandboxes need namespaces, mounts and cgroups.
          securityContext: { privileged: true }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
            - { name: hosts, containerPort: 8082 }
          env:
            - { name: HEARTH_DATA_DIR, value: /var/lib/hearth }
            - { name: HEARTH_MASTER_KEY_FILE, value: /etc/hearth/secret/master-key }
            - { name: HEARTH_STORE__URL, value: {{ required "set `store.url` to s3://BUCKET/PREFIX" .Values.store.url | quote }} }
            - { name: HEARTH_STORE__ENDPOINT, value: {{ .Values.store.endpoint | quote }} }
            - { name: HEARTH_CLUSTER__LISTEN, value: "0.0.0.0:8082" }
            - { name: HEARTH_CLUSTER__ADVERTISE, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: HEARTH_CLUSTER__NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            {{- $secret := include "hearth.secret" . }}
            - { name: HEARTH_DATABASE, valueFrom: { secretKeyRef: { name: {{ $secret }}, key: database } } }
            - name: PGSSLROOTCERT
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: database-ca, optional: true } }
            - name: AWS_ACCESS_KEY_ID
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: aws-access-key-id, optional: true } }
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: { secretKeyRef: { name: {{ $secret }}, key: aws-secret-access-key, optional: true } }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/hearth }
            - { name: settings, mountPath: /etc/hearth/settings, readOnly: true }
            - { name: secret, mountPath: /etc/hearth/secret, readOnly: true }
            {{- if .Values.requireKvm }}
            - { name: kvm, mountPath: /dev/kvm }
            {{- end }}
      volumes:
        - {{ omit .Values.volume (gt (len .Values.volume) 1 | ternary "emptyDir" "") | merge (dict "name" "data") | toJson }}
        - { name: settings, configMap: { name: {{ include "hearth.name" . }} } }
        - name: secret
          secret: { secretName: {{ $secret }}, defaultMode: 0400, items: [{ key: master-key, path: master-key }] }
        {{- if .Values.requireKvm }}
        - { name: kvm, hostPath: { path: /dev/kvm, type: CharDevice } }
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "hearth.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels: {{- include "hearth.labels" . | nindent 6 }}
