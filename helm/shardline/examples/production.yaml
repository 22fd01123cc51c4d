# Unlike GPUs behind one Ingress, with autoscaling, alerts and dashboards.
model:
  hub: bartowski/Qwen_Qwen3.6-27B-GGUF:Q4_K_M

cache:
  volume:
    persistentVolumeClaim: {claimName: shardline-cache}  # ReadWriteMany

args: [--alias, qwen, --log-format, json]

pools:
  h100:
    replicas: 2
    gpus: 1
    variant: cuda13
    autoscaling: {maxReplicas: 6, queuedPerPod: 4}
    resources:
      requests: {cpu: 4, memory: 8Gi}
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  l4:
    gpus: 2
    args: [--parallel, 16, --cache-type-k, q8_0, --cache-type-v, q8_0]
    resources:
      requests: {cpu: 6, memory: 12Gi}
    runtimeClassName: nvidia
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-L4
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  tlsSecret: llm-tls

monitoring:
  serviceMonitor: true
  alerts: true
  dashboards: true
  labels:
    release: kube-prometheus-stack
