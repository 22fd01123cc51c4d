# One pipeline over two pods with a GPU each, for a model that no single node holds. Both pods mount
# the claim, so it must be ReadOnlyMany or ReadWriteMany.
# With `--set pools.pipeline.gpus=0`, each pod runs a CPU stage instead.
model:
  volume:
    persistentVolumeClaim: {claimName: models}
  file: Qwen3-Coder-30B-A3B-Instruct-Q4_K_M.gguf

pools:
  pipeline:
    nodes: 2
    gpus: 1
    resources:
      requests: {cpu: 4, memory: 16Gi}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
