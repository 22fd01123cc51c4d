"""The ops of a stack: a transformer with no mask and no cache, such as a vision tower or BERT.

`reference/stack.py` spells out what each computes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import Floats, Ints
from shardline.kernels.weight import Weight

MOST_TABLES = 4  # in one `look_up`
MOST_HEAD_SIZE = 128
MULTIPLE = 8  # of every head size, and of the width of every product's input
TILE_QUERIES = 128

# Each back end has its own types for these, and the model only passes them around.
Tensor: TypeAlias = Any  # the input of a product, with a row for each row or output of the job
Linear: TypeAlias = Any  # a matrix and its bias
Table: TypeAlias = Any
LayerNorm: TypeAlias = Any
Turns: TypeAlias = Any


class Curve(IntEnum):
    """What follows a product. The kernels have the same numbers."""

    NONE = 0
    GELU_TANH = 1
    GELU_ERF = 2
    TANH = 3


@dataclass(frozen=True)
class StackLimits:
    rows: int  # of a job
    outputs: int
    width: int  # of the residual stream
    inner: int  # no tensor or product has more than `rows` times so many values
    result_width: int
    patch_bytes: int = 0


@dataclass(frozen=True)
class Job:
    """Whole inputs, whose rows follow each other."""

    lengths: Ints
    ids: Ints  # [tables, rows]
    shares: Floats  # [tables, rows]
    spans: Ints  # [outputs, 2]: the first row of each, and how many it covers
    patches: NDArray[np.uint8] | None = None  # [rows, patch bytes]
    places: Ints | None = None  # [rows, 2]: a patch's row and column

    @property
    def rows(self) -> int:
        return int(self.ids.shape[1])

    def tiles(self) -> Ints:
        """[tiles, 3]: the first of up to TILE_QUERIES rows, and their input's start and end."""
        ends, counts = np.cumsum(self.lengths), -(-self.lengths // TILE_QUERIES)
        start, end = np.repeat(ends - self.lengths, counts), np.repeat(ends, counts)
        within = np.arange(len(start)) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.stack([start + TILE_QUERIES * within, start, end], 1).astype(np.int32)


# Runs a job, and pauses every few tens of milliseconds of the device's time. One job at a time.
Run: TypeAlias = Callable[[Job], Iterator[None]]


class StackBackend(Protocol):
    """One stack on one device. It is built from `StackLimits`."""

    # Loading. No result reads its arguments again.

    def load_linear(self, weights: Sequence[Weight], bias: Floats) -> Linear:
        """The rows of each weight follow those of the one before."""

    def load_table(self, weight: Weight) -> Table: ...

    def load_norm(self, gain: Floats, bias: Floats | None, epsilon: float) -> LayerNorm:
        """With no bias it is an RMS norm, which leaves the mean in."""

    def load_turns(self, turns: Floats) -> Turns:
        """[places, head size / 4, 2]: the cosine and sine of each frequency, at each place."""

    def prepare(self, forward: Callable[[], None]) -> Run:
        """Record and compile the ops that `forward` calls. It may not depend on the job."""

    def memory_bytes(self) -> int:
        """Of this stack alone, once the largest job has run."""

    def read(self) -> Callable[[], Floats]:
        """Copy the results of the job that has run to the host, as [outputs, result width].

        Any thread may call the function, which waits for the device. Later jobs do not change it.
        """

    # Ops. The result of `norm` lasts until the next `norm`. Any other tensor is for the next op.

    def look_up(self, tables: Sequence[Table]) -> None:
        """Set the residual stream to the sum of each table's row times its share."""

    def patches(self) -> Tensor:
        """Each byte as (byte - 128) / 128."""

    def add_linear(self, x: Tensor, linear: Linear) -> None:
        """Add the product to the residual stream. `norm` is the next op."""

    def norm(self, norm: LayerNorm, keep: bool) -> Tensor:
        """Of the residual stream, which becomes the result if that is to be kept."""

    def attend(self, x: Tensor, qkv: Linear, heads: int, turns: Turns | None) -> Tensor:
        """Each row sees all of its input.

        Pair i of a query or key is (i, i + head size / 2). The first half of the pairs are turned
        by the patch's row, and the others by its column.
        """

    def linear(self, x: Tensor, linear: Linear, curve: Curve) -> Tensor:
        """`x` is not itself a result of `linear`."""

    def join(self, x: Tensor, count: int) -> Tensor:
        """So many adjacent rows of `norm` as one, for a job that has an output for each."""

    def norm_joined(self, norm: LayerNorm, count: int) -> Tensor:
        """The norm of the residual stream's rows, joined first."""

    def means(self, norm: LayerNorm | None) -> Tensor:
        """The mean of the residual stream over each output's span, normed if asked."""

    def emit_means(self) -> None:
        """Set the first columns of the results to those means."""

    def emit(self, x: Tensor, linear: Linear, column: int) -> None:
        """Set the results from this column on to the product."""


MakeStack: TypeAlias = Callable[[StackLimits], StackBackend]
