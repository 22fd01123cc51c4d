# Four GPUs in one pod. A pipeline takes the fewest that hold the model, and the rest become replicas.
model:
  volume:
    persistentVolumeClaim: {claimName: models}
  file: Qwen3-Coder-30B-A3B-Instruct-Q4_K_M.gguf

pools:
  gpu:
    gpus: 4
    args: [--replicas, auto]
    resources:
      requests: {cpu: 12, memory: 24Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
