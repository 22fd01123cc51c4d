# A Jetson Orin with JetPack 6, whose GPU and CPU share the memory within this limit.
model:
  hub: bartowski/Qwen_Qwen3.5-0.8B-GGUF:Q4_K_M

podSecurityContext:
  # The groups that own the GPU's device files: see `getent group video render` on the node.
  supplementalGroups: [44, 104]

pools:
  orin:
    variant: jetson
    gpus: 1
    args: [--ctx-size, 16384, --parallel, 4]
    resources:
      requests: {cpu: 2}
      limits: {memory: 6Gi}
    runtimeClassName: nvidia
    nodeSelector:
      kubernetes.io/arch: arm64
