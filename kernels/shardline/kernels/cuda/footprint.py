"""How much device memory things take. It imports no CUDA library, so that planning can use it."""

from shardline.kernels.weight import Weight

# The context, cuBLAS, NCCL, graphs, one expanded matrix and split-K partial sums.
FIXED_BYTES = 1200 << 20


def matrix_bytes(weight: Weight) -> int:
    return int(weight.data.size * 1.03)
