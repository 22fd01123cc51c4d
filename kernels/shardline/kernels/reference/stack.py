"""A stack's ops in float32, on fully expanded weights."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shardline.kernels.batch import Floats
from shardline.kernels.records import Activation
from shardline.kernels.reference.functions import Array, activate, softmax
from shardline.kernels.stacks import Curve, Job, Run, StackLimits
from shardline.kernels.weight import Weight

Linear = tuple[Array, Array]
LayerNorm = tuple[Array, Array | None, float]

_erf = np.vectorize(math.erf, [np.float32])


class ReferenceStack:
    _job: Job
    _hidden: Array
    _results: Array

    def __init__(self, limits: StackLimits) -> None:
        self._limits, self._bytes = limits, 0

    def load_linear(self, weights: Sequence[Weight], bias: Floats) -> Linear:
        return np.concatenate([self.load_table(weight) for weight in weights]), self._keep(bias)

    def load_table(self, weight: Weight) -> Array:
        return self._keep(weight.floats())

    def load_norm(self, gain: Floats, bias: Floats | None, epsilon: float) -> LayerNorm:
        return self._keep(gain), None if bias is None else self._keep(bias), epsilon

    def load_turns(self, turns: Floats) -> Array:
        return self._keep(turns[..., 0] + 1j * turns[..., 1])

    def prepare(self, forward: Callable[[], None]) -> Run:
        def run(job: Job) -> Iterator[None]:
            self._job = job
            self._results = np.zeros((len(job.spans), self._limits.result_width), np.float32)
            yield
            forward()

        return run

    def memory_bytes(self) -> int:
        return self._bytes

    def read(self) -> Callable[[], Floats]:
        return self._results.copy

    def look_up(self, tables: Sequence[Array]) -> None:
        each = zip(tables, self._job.ids, self._job.shares, strict=True)
        self._hidden = np.sum([table[ids] * shares[:, None] for table, ids, shares in each], 0)

    def patches(self) -> Array:
        return np.asarray(self._job.patches, np.float32) / 128 - 1

    def add_linear(self, x: Array, linear: Linear) -> None:
        self._hidden = self._hidden + self.linear(x, linear, Curve.NONE)

    def norm(self, norm: LayerNorm, keep: bool) -> Array:
        normed = _normed(self._hidden, norm)
        if keep:
            self._hidden = normed
        return normed

    def attend(self, x: Array, qkv: Linear, heads: int, turns: Array | None) -> Array:
        q, k, v = (
            self.linear(x, qkv, Curve.NONE).reshape(len(x), 3, heads, -1).transpose(1, 2, 0, 3)
        )
        if turns is not None:
            q, k = (_turned(each, turns[self._job.places].reshape(len(x), -1)) for each in (q, k))
        cuts = np.cumsum(self._job.lengths)[:-1]
        inputs = zip(*(np.split(each, cuts, 1) for each in (q, k, v)), strict=True)
        mixed = [softmax(q @ k.swapaxes(1, 2) * q.shape[2] ** -0.5) @ v for q, k, v in inputs]
        return np.concatenate(mixed, 1).swapaxes(0, 1).reshape(len(x), -1)

    def linear(self, x: Array, linear: Linear, curve: Curve) -> Array:
        y: Array = x @ linear[0].T + linear[1]
        match curve:
            case Curve.GELU_TANH:
                return activate(Activation.GELU, y, np.ones_like(y))
            case Curve.GELU_ERF:
                return np.asarray(y / 2 * (1 + _erf(y * 0.5**0.5)))
            case Curve.TANH:
                return np.asarray(np.tanh(y))
        return y

    def join(self, x: Array, count: int) -> Array:
        return x.reshape(len(x) // count, -1)

    def norm_joined(self, norm: LayerNorm, count: int) -> Array:
        return _normed(self.join(self._hidden, count), norm)

    def means(self, norm: LayerNorm | None) -> Array:
        means = np.stack([self._hidden[row:][:count].mean(0) for row, count in self._job.spans])
        return _normed(means, norm) if norm else means

    def emit_means(self) -> None:
        self._results[:, : self._limits.width] = self.means(None)

    def emit(self, x: Array, linear: Linear, column: int) -> None:
        self._results[:, column:][:, : len(linear[0])] = self.linear(x, linear, Curve.NONE)

    def _keep(self, values: Array) -> Array:
        self._bytes += values.nbytes
        return np.array(values)


def _normed(x: Array, norm: LayerNorm) -> Array:
    gain, bias, epsilon = norm
    if bias is not None:
        x = x - x.mean(1, keepdims=True)
    x = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + epsilon) * gain
    return np.asarray(x if bias is None else x + bias)


def _turned(heads: Array, turns: Array) -> Array:
    first, second = np.split(heads, 2, -1)
    turned = (first + 1j * second) * turns
    return np.concatenate([turned.real, turned.imag], -1)
