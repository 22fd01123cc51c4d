"""What a stack keeps on a GPU, and the bounds that keep its halves from overflowing.

Every tensor of halves is a norm, or one product away from one. So the weights alone bound it,
whatever the input, and it is stored smaller by the power of two that this bound asks for.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from shardline.kernels.weight import Weight

_ROOM = 1 << 15  # half of the largest half, which leaves room to turn a pair


@dataclass(frozen=True)
class Halves:
    """Rows in plain order. True values are `scale` times these."""

    pointer: int
    width: int
    most: float  # no true value is larger
    total: float  # nor is the sum of a row's magnitudes
    per_output: bool = False

    @property
    def scale(self) -> float:
        return 2.0 ** math.frexp(self.most / _ROOM)[1] if self.most > _ROOM else 1.0

    @property
    def argument(self) -> tuple[int, int, float]:
        return self.pointer, self.width, 1 / self.scale


@dataclass(frozen=True)
class Linear:
    """Halves, with rows of zeros up to a multiple of 8, and floats."""

    matrix: int
    bias: int
    rows: int
    largest_weight: float
    largest_bias: float

    def most(self, x: Halves) -> float:
        return self.largest_weight * x.total + self.largest_bias


@dataclass(frozen=True)
class LayerNorm:
    gain: int
    bias: int
    epsilon: float
    most: float
    total: float


def norm_bounds(gain: NDArray[Any], bias: NDArray[Any] | None) -> tuple[float, float]:
    """Before its gain, a normed row has a length of at most the root of its width."""
    gains, root = np.abs(gain, dtype=np.float64), len(gain) ** 0.5
    biases = np.abs(0.0 if bias is None else bias)
    return float((root * gains + biases).max()), float(root * math.hypot(*gains) + biases.sum())


def halves_of(weight: Weight) -> NDArray[np.float16]:
    if weight.type == GGMLQuantizationType.F16:
        return weight.data.view(np.float16)
    with np.errstate(over="ignore"):
        return weight.floats().astype(np.float16)


def largest_of(halves: NDArray[np.float16]) -> float:
    """Magnitudes have the order of their bits, which are far quicker to compare."""
    return float((halves.view(np.uint16) & 0x7FFF).max().view(np.float16))
