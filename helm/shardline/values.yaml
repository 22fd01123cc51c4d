# Each pool runs REPOSITORY:TAG-VARIANT, such as shardline:0.1.0-cuda12.
image:
  repository: shardline
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets

model:
  # USER/REPO[:QUANT] on the Hugging Face hub. It is not used if there is a volume.
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  # A volume source that holds the model, such as {persistentVolumeClaim: {claimName: models}}.
  # It is attached read-only, so the pods' user must be able to read the file as it is.
  volume: {}
  # The GGUF file in the volume, or an exact file in the repository.
  file: ""
  # For pictures: the projector's file in the volume. A repository's own is fetched with the model.
  # "none" goes without one.
  projector: ""

# Several models in each server, of which a request's `model` chooses. With dir or presets, model.hub
# and model.file are not used.
models:
  dir: ""  # a folder of GGUF files in model.volume; "." is its top
  # Flags without their dashes, by a model's name, or by "*" for all. A model outside dir needs
  # hf-repo, or model with a path under /models.
  presets: {}
  max: 4  # loaded at once in each server; 0 is no limit
  sleepIdleSeconds: 0  # after which an idle model frees its memory, also an only one; 0 is never

# A volume source for downloaded models and compiled kernels. The default is an emptyDir, with which
# each new pod downloads the model again. Pods may share a ReadWriteMany claim.
cache:
  volume: {}

# An upgrade keeps the Secret's keys and tokens unless it gives new ones.
auth:
  requireApiKey: true
  apiKey: ""  # one, or several with commas between; default: a random one
  hubToken: ""
  # A Secret of your own instead, with the keys api-key, hub-token (optional) and ray-token (for
  # pools with several nodes). Use it with Argo CD, which cannot read the last release's Secret.
  existingSecret: ""

# Flags of `shardline serve`, and variables, for every pool.
args: []
env: []

# Servers, by name. One Service covers them all. With none, there is one CPU server.
pools: {}
#  NAME:
#    replicas: 1        # servers
#    nodes: 1           # pods that each server's pipeline may span
#    gpus: 0            # in each pod
#    variant: cuda12    # the image: cpu (the default without GPUs), cuda12, cuda13 or jetson
#    args: []           # these two follow the top-level ones, and so win
#    env: []
#    resources: {}      # of each pod, apart from GPUs
#    nodeSelector: {}
#    tolerations: []
#    affinity: {}
#    runtimeClassName: ""
#    # For nodes: 1. By default a new CPU pod starts before an old one stops, and a new GPU pod after.
#    strategy: {}
#    # For nodes: 1. Grows the pool from `replicas`, and needs a custom-metrics adapter.
#    autoscaling: {maxReplicas: 8, queuedPerPod: 4}

startupSeconds: 3600  # to download and load the model
drainSeconds: 120  # for running requests, once a pod is told to stop
sharedMemory: 1Gi  # /dev/shm, for Ray and NCCL

podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

disruptionBudget:
  maxUnavailable: 1  # pods of each pool

networkPolicy:
  enabled: true

service:
  type: ClusterIP
  port: 8080
  annotations: {}
  sessionAffinity: None  # ClientIP keeps each client on one pod, where there is no Ingress

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # Requests that agree in all of these go to the same pod, and those with none to the least busy.
  affinityHeaders: [X-Conversation-Id, X-Claude-Code-Session-Id, Session-Id, X-Session-Id, X-Session-Affinity]
  annotations: {}
  # HAProxy pods behind the Ingress, which make that choice.
  router:
    enabled: auto  # true, false, or auto: true unless the Ingress is already running without them
    image: haproxy:3.2
    replicas: 2
    clusterDomain: cluster.local
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    nodeSelector: {}
    tolerations: []

monitoring:
  serviceMonitor: false  # these two need the Prometheus Operator
  alerts: false
  dashboards: false  # ConfigMaps for Grafana's sidecar
  labels: {}  # on all three, for the selectors of Prometheus and Grafana
  # Let /metrics answer without the API key, also through the Ingress.
  publicMetrics: false
