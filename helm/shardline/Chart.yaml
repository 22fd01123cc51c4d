apiVersion: v2
name: shardline
description: A fast, fault-tolerant HTTP server for GGUF language models
type: application
version: 0.1.0
appVersion: 0.1.0
# For sidecar containers, the sleep hook and the pod-index label.
kubeVersion: ">=1.30.0-0"
