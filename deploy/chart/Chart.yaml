apiVersion: v2
name: hearth
description: A self-hosted runner of HTTP functions in snapshot-restored sandboxes
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
