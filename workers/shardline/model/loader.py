"""Hands a layer's tensors to a back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shardline.kernels.backend import (
    Activation,
    Backend,
    Journal,
    Matrix,
    Norm,
    Pages,
    Rope,
    Slots,
    Vector,
)
from shardline.kernels.batch import Floats
from shardline.kernels.formats import native
from shardline.kernels.weight import Weight
from shardline.model.config import CONV_TAPS
from shardline.model.rope import RopeConfig
from shardline.model.tensors import LayerWeights


@dataclass(frozen=True)
class Loader:
    backend: Backend
    weights: LayerWeights
    epsilon: float
    progress: Callable[[int], None]  # takes the file bytes just loaded
    host_matrices: frozenset[str] = frozenset()
    host_caches: bool = False

    def has(self, name: str) -> bool:
        return name in self.weights.vectors

    def vector(self, name: str) -> Vector:
        return self.backend.vector(self.floats(name))

    def optional(self, name: str) -> Vector | None:
        return self.vector(name) if self.has(name) else None

    def taps(self, name: str) -> Vector:
        """A shorter convolution gets zeros for the oldest inputs."""
        taps = self.floats(name).reshape(self.weights.vectors[name].rows, -1)
        return self.backend.taps(np.pad(taps, [(0, 0), (CONV_TAPS - taps.shape[1], 0)]).ravel())

    def norm(self, name: str, scale: float = 1.0) -> Norm:
        return Norm(self.backend.vector(self.floats(name) * np.float32(scale)), self.epsilon)

    def matrix(self, name: str, *below: str) -> Matrix:
        """The rows of those `below` follow its own."""
        weight = self.weights.stacks.get(name)
        if weight is None:
            weight, *rest = (_in_rows(self.weights.matrices[each]) for each in (name, *below))
            if rest:
                weight = replace(weight, data=np.concatenate([w.data for w in (weight, *rest)]))
        matrix = self.backend.matrix(native(weight), weight.name in self.host_matrices)
        self.progress(weight.data.size)
        return matrix

    def matrices(self, *names: str) -> list[Matrix]:
        return [self.matrix(name) for name in names]

    def finished(self, name: str, activation: Activation = Activation.SILU) -> Matrix:
        """With its experts' biases, if it has any."""
        biased = name in self.weights.stacks and self.has(f"{name}.bias")
        bias = self.floats(f"{name}.bias") if biased else None
        return self.backend.finish(self.matrix(name), activation, bias)

    def pages(
        self, heads: int, key_width: int, value_width: int, latent: bool, window: int = 0
    ) -> Pages:
        return self.backend.pages(heads, key_width, value_width, latent, self.host_caches, window)

    def slots(self, floats: int) -> Slots:
        return self.backend.slots(floats, self.host_caches)

    def journal(self, floats: int, shared: bool) -> Journal:
        return self.backend.journal(floats, shared, self.host_caches)

    def floats(self, name: str) -> Floats:
        weight = self.weights.vectors[name]
        self.progress(weight.data.size)
        return weight.floats().ravel()


def load_rope(backend: Backend, config: RopeConfig, divisors: Weight | None) -> Rope:
    frequencies = config.frequencies(divisors.floats().ravel() if divisors else None)
    turns = config.width // 2, config.adjacent, config.magnitude
    sharpening = config.temperature, config.original_context
    sections = config.sections if backend.limits.picture_parts else (0, 0)
    return Rope(backend.vector(frequencies), *turns, *sharpening, sections)


def weightless_norm(backend: Backend, size: int, epsilon: float) -> Norm:
    return Norm(backend.vector(np.ones(size, np.float32)), epsilon)


def _in_rows(weight: Weight) -> Weight:
    """Back ends want rows that follow each other. Those of a dry run are all in one place."""
    rows = weight.data.reshape(-1, weight.data.shape[-1])
    return replace(weight, data=np.ascontiguousarray(rows) if rows.strides[0] else rows)
