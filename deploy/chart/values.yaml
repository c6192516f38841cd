# Built from deploy/Dockerfile.
image: ""
imagePullSecrets: []
replicas: 3

store:
  url: "" # s3://BUCKET/PREFIX
  endpoint: "" # For stores other than AWS.

# A Secret of your own, with the keys `database` and `master-key`, and perhaps `database-ca`, `aws-access-key-id` and
# `aws-secret-access-key`. Without one, the chart makes it from `secrets`.
existingSecret: ""
secrets:
  database: "" # postgres://... Its certificate is verified, unless the URL has an `sslmode`.
  databaseCa: "" # In PEM and under 128 KiB, if no public authority has signed that certificate.
  masterKey: "" # openssl rand -hex 32. Keep a copy: no secret can be read without it.
  awsAccessKeyId: ""
  awsSecretAccessKey: ""

# The server's settings file, as TOML.
settings: ""
# More variables, as in a container's `env`.
env: []

resources:
  requests: { cpu: "2", memory: 8Gi }
  # Sandboxes get 80% of this, unless `limits.memory` is among the settings.
  limits: { memory: 8Gi }
# For the data dir, which holds copies, logs and live sandboxes' disks.
volume:
  emptyDir: {}

# The pod is privileged, so it has /dev/kvm wherever its node does. With this, it does not start on other nodes.
requireKvm: false
nodeSelector: {}
tolerations: []

# How long a pod may take to move its sessions.
terminationGracePeriodSeconds: 600
maxUnavailable: 1

service:
  type: ClusterIP
  port: 80
  annotations: {}
serviceAccount:
  annotations: {} # For a role in AWS, in place of keys.

# For the Prometheus operator. Pods have the `prometheus.io` annotations either way.
podMonitor: false

# It needs an adapter that serves these two as pod metrics. Each is an average over the pods.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  memoryUsed: 5Gi
  queuedRequests: "10"
