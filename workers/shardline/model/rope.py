"""Rotary position frequencies, with linear, YaRN and Llama 3 scaling as llama.cpp applies them."""

import math
from dataclasses import dataclass

import numpy as np

from shardline.kernels.batch import Floats

SCALINGS = ("none", "linear", "yarn")


@dataclass(frozen=True)
class RopeOverride:
    """llama-server's rope flags. None keeps the file's value."""

    scaling: str | None = None  # one of SCALINGS
    factor: float | None = None  # `--rope-scale`, or 1 / `--rope-freq-scale`
    base: float | None = None
    original_context: int | None = None


@dataclass(frozen=True)
class RopeConfig:
    width: int  # values turned in each head
    adjacent: bool
    base: float
    factor: float
    yarn: bool
    original_context: int
    beta_fast: float
    beta_slow: float
    magnitude: float

    def frequencies(self, divisors: Floats | None) -> Floats:
        """Radians per position for each pair. Llama 3 stores its scaling as `divisors`."""
        pairs = np.arange(self.width // 2)
        plain = self.base ** (-2.0 * pairs / self.width)
        if divisors is not None:
            plain = plain / divisors
        unscaled_share = np.zeros(len(pairs))
        if self.yarn:
            low = max(math.floor(self._pair_turning(self.beta_fast)), 0)
            high = min(math.ceil(self._pair_turning(self.beta_slow)), self.width - 1)
            unscaled_share = 1 - np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        scaled = plain * (unscaled_share + (1 - unscaled_share) / self.factor)
        return np.asarray(scaled, np.float32)

    def _pair_turning(self, turns: float) -> float:
        """The pair that turns this many times over the original context."""
        wavelength = self.original_context / turns
        return self.width * math.log(wavelength / math.tau) / (2 * math.log(self.base))


def yarn_gain(factor: float, multiplier: float = 0.1) -> float:
    """YaRN's correction for the attention that stretching positions flattens."""
    return 1 + multiplier * math.log(max(factor, 1.0))
