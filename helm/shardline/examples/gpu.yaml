# One server on one GPU. If the model does not fit on it, the pod fails and says why.
model:
  hub: bartowski/Qwen_Qwen3.6-27B-GGUF:Q4_K_M

pools:
  gpu:
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 8Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
