"""Runs the same ops on a back end and on the reference, through the Backend protocol alone.

A test's `model` loads weights into the back end that it is given, and returns a `forward`. Inputs
enter through the residual stream, and results leave by being added to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Q

from shardline.kernels.backend import Norm
from shardline.kernels.reference.backend import ReferenceBackend
from shardline.kernels.weight import Weight
from tests.support.batches import LIMITS, Sequences
from tests.support.models import random_weight

# Each side of every count at which some back end changes kernels.
BATCH_SIZES = (1, 2, 3, 8, 9, 17, 40, 70, 130, 300, 520)
# Errors are a row's RMS error over the RMS of the results. Half-precision operands cost 0.0005.
FLOAT_ERROR = 0.004


@dataclass(frozen=True)
class Subject:
    make: Callable  # takes limits and the residual stream's width
    quantized_error: float  # of one product with quantized weights


class Runner:
    def __init__(self, make, model, hidden, limits=LIMITS):
        self.backend = make(limits, hidden)
        self.run = self.backend.prepare(model(self.backend), lambda: None)

    def step(self, batch, x):
        frame = self.backend.upload(batch)
        self.backend.write(frame, x)
        self.run(frame)
        return frame

    def added(self, batch, x):
        """What the step adds to the residual stream `x`."""
        return self.backend.read(self.step(batch, x))() - x


def compare(subject, model, hidden, batches, error=FLOAT_ERROR, limits=LIMITS):
    tested = Runner(subject.make, model, hidden, limits)
    reference = Runner(ReferenceBackend, model, hidden, limits)
    for i, batch in enumerate(batches):
        x = normal(len(batch.tokens), hidden, seed=i)
        assert_close(tested.added(batch, x), reference.added(batch, x), error, f"batch {i}")


def assert_close(got, expected, error, label=""):
    assert got.shape == expected.shape
    used = np.any(expected != 0, axis=0)
    assert used.any()
    assert not got[:, ~used].any(), label
    got, expected = got[:, used].astype(np.float64), expected[:, used].astype(np.float64)
    sizes = np.sqrt(np.mean(expected**2, axis=1))
    errors = np.sqrt(np.mean((got - expected) ** 2, axis=1)) / np.maximum(sizes, sizes.mean())
    worst = errors.argmax()
    assert errors[worst] <= error, f"{label}: row {worst} of {len(got)} is off by {errors[worst]}"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def halves(values):
    return Weight("halves", Q.F16, np.ascontiguousarray(values, np.float16).view(np.uint8))


def random_matrix(ops, *shape, seed=0, kind=Q.F16):
    return ops.matrix(_random_weight(kind, shape, seed))


_random_weight = cache(random_weight)


def random_norm(ops, size, seed=0):
    return Norm(ops.vector(1 + normal(size, seed=seed) / 4), 1e-5)


def identity(ops, hidden, width, column=0):
    """For `add_linear`: puts a tensor of this width in the residual stream, from `column` on."""
    return ops.matrix(halves(np.eye(hidden, width, -column)))


def prompts(sizes=BATCH_SIZES):
    return [Sequences().batch({0: size}) for size in sizes]
