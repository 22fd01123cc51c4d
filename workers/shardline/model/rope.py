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
    factor: float = 1.0
    yarn: bool = False
    original_context: int = 1
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    magnitude: float = 1.0
    exact_ramp: bool = False  # YaRN's; otherwise its ends are rounded to whole pairs
    divisors: str | None = None  # a tensor's name
    temperature: float = 0.0  # sharpens queries with each original context that they lie past
    sections: tuple[int, int] = (0, 0)  # pairs that turn by a picture's lines, and by its columns

    def frequencies(self, divisors: Floats | None) -> Floats:
        """Radians per position for each pair. Llama 3 stores its scaling as `divisors`."""
        pairs = np.arange(max(self.width // 2, 1))  # no back end has empty vectors
        plain = self.base ** (-2.0 * pairs / max(self.width, 1))
        if divisors is not None:
            plain = plain / divisors
        unscaled_share = np.zeros(len(pairs))
        if self.yarn:
            low, high = self._pair_turning(self.beta_fast), self._pair_turning(self.beta_slow)
            if not self.exact_ramp:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, self.width - 1)
            unscaled_share = 1 - np.clip((pairs - low) / max(high - low, 0.001), 0, 1)
        scaled = plain * (unscaled_share + (1 - unscaled_share) / self.factor)
        return np.asarray(scaled, np.float32)

    def _pair_turning(self, turns: float) -> float:
        """The pair that turns this many times over the original context."""
        wavelength = self.original_context / turns
        return self.width * math.log(wavelength / math.tau) / (2 * math.log(self.base))


NO_ROPE = RopeConfig(0, False, 1e4)


def yarn_gain(factor: float, multiplier: float = 0.1) -> float:
    """YaRN's correction for the attention that stretching positions flattens."""
    return 1 + multiplier * math.log(max(factor, 1.0))
