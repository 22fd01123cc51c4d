"""A tensor as a GGUF file stores it."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import Floats


@dataclass(frozen=True)
class Weight:
    """Quantized rows, usually a view of a memory-mapped file.

    `data` is [rows, row bytes], or [groups, rows, row bytes] for a stack of experts or heads.
    Each group's rows are contiguous; the groups need not be.
    """

    name: str
    type: gguf.GGMLQuantizationType
    data: NDArray[np.uint8]

    @property
    def width(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return int(self.data.shape[-1]) // block_bytes * block_weights

    @property
    def rows(self) -> int:
        return int(self.data.shape[-2])

    @property
    def groups(self) -> int:
        return int(self.data.shape[0]) if self.data.ndim == 3 else 1

    def take(self, start: int, stop: int) -> "Weight":
        """Rows start .. stop - 1 of every group, without a copy."""
        return replace(self, data=self.data[..., start:stop, :])

    def floats(self) -> Floats:
        return gguf.quants.dequantize(np.ascontiguousarray(self.data), self.type)
