"""Device names that mean more than one card. A GPU is "CUDA0", "CUDA1" and so on."""

CPU = "CPU"
ANY_GPU = "gpu"  # in `-dev` only
