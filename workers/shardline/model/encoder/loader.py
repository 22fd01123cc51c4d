"""Finds a stack's tensors, checks them, and hands them to a back end."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType

from shardline.kernels.batch import Floats
from shardline.kernels.stacks import LayerNorm, Linear, StackBackend, Table
from shardline.kernels.weight import Weight
from shardline.model.checkpoint import Checkpoint

Progress = Callable[[int, int], None]  # takes the bytes loaded so far, and their total


class StackLoader:
    """Tensors are named without `.weight` and `.bias`, except to `weight` and `floats`."""

    def __init__(
        self, file: Checkpoint, backend: StackBackend, epsilon: float, progress: Progress
    ) -> None:
        self.file, self.backend, self._epsilon, self._progress = file, backend, epsilon, progress
        self._unused = {name: info.data.size for name, info in file.tensors.items()}
        self._loaded, self._total = 0, sum(self._unused.values())

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.file.tensors

    def weight(self, name: str, *shape: int) -> Weight:
        weight = self.file.weight(name, *shape)
        try:
            replace(weight, data=np.zeros((1, weight.data.shape[-1]), np.uint8)).floats()
        except NotImplementedError:
            cause = f"tensor {name} has unsupported type {weight.type.name}"
            raise self.file.error(cause) from None
        self._loaded += self._unused.pop(name, 0)
        self._progress(self._loaded, self._total)
        return weight

    def floats(self, name: str, *shape: int) -> Floats:
        return self.weight(name, *shape).floats().reshape(shape)

    def table(self, name: str, rows: int, width: int) -> Table:
        return self.backend.load_table(self.weight(f"{name}.weight", rows, width))

    def norm(self, name: str, width: int, rms: bool = False) -> LayerNorm:
        gain = self.floats(f"{name}.weight", width)
        bias = None if rms else self.floats(f"{name}.bias", width)
        return self.backend.load_norm(gain, bias, self._epsilon)

    def linear(self, rows: int, width: int, *names: str, biased: bool = True) -> Linear:
        """Of each name, so many rows."""
        weights = [self.weight(f"{name}.weight", rows, width) for name in names]
        if not biased:
            return self.backend.load_linear(weights, np.zeros(rows * len(names), np.float32))
        biases = [self.floats(f"{name}.bias", rows) for name in names]
        return self.backend.load_linear(weights, np.concatenate(biases))

    def computed(self, name: str, matrix: Floats, bias: Floats) -> Linear:
        """A product that is not in the file as it is used."""
        data = np.ascontiguousarray(matrix, np.float32).view(np.uint8)
        return self.backend.load_linear([Weight(name, GGMLQuantizationType.F32, data)], bias)

    def finish(self, *prefixes: str) -> None:
        """Refuse a file whose arithmetic has more to it than was loaded."""
        for name in sorted(self._unused):
            if name.startswith(prefixes):
                raise self.file.error(f"tensor {name!r} is no part of this model as we run it")
        self._progress(self._total, self._total)
