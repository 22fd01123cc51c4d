"""Back ends: the ops that a model is written in, for CUDA and for the CPU."""
