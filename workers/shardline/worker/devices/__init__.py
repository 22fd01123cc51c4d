"""What a machine has to compute with, found without creating a CUDA context."""
