# Two CPU servers. They request no GPU and see none, even on a node that has some.
model:
  hub: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  cpu:
    replicas: 2
    # A server runs as many threads as its CPU limit, and sizes its KV cache by its memory limit.
    resources:
      limits: {cpu: 4, memory: 4Gi}
