"""What the reference's ops take: a step's frame, a layer's pages, and a matrix."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shardline.kernels.backend import Activation, Rope
from shardline.kernels.batch import PAGE_TOKENS, REMEMBERED, Batch, Floats, Ints, Outputs
from shardline.kernels.reference.functions import Array


@dataclass
class Frame:
    batch: Batch
    tokens: Ints
    positions: Array
    hidden: Floats
    outputs: Outputs = field(default_factory=lambda: Outputs(np.empty(0, np.int32), {}))

    def sequences(self) -> Iterator[tuple[np.void, slice]]:
        for sequence in self.batch.sequences:
            yield sequence, slice(sequence["row"], sequence["row"] + sequence["count"])

    def resolved(self, last_samples: Ints) -> Ints:
        """The tokens. A sibling may have sampled some since the upload."""
        drafted = self.tokens <= REMEMBERED
        self.tokens[drafted] = last_samples[REMEMBERED - self.tokens[drafted]].clip(0)
        return self.tokens

    def turns(self, rope: Rope) -> Array:
        """The positions by which rows turn: one for each row, or for each row and pair."""
        places, (down, across) = self.batch.places, rope.sections
        if not (len(places) and any(rope.sections)):
            return self.positions
        turns = np.repeat(places["time"][:, None], rope.pairs, 1)
        turns[:, 1 : 3 * down : 3] = places["down"][:, None]
        turns[:, 2 : 3 * across : 3] = places["across"][:, None]
        return turns

    @property
    def sights(self) -> Array:
        """For each row, the first key that it must not see."""
        return self.batch.places["sight"] if len(self.batch.places) else self.positions + 1

    def cells(self, sequence: np.void, positions: Array) -> Array:
        """Where a sequence's positions lie in the KV pool."""
        pages = self.batch.pages[sequence["pages"] + positions // PAGE_TOKENS]
        return np.asarray(pages * PAGE_TOKENS + positions % PAGE_TOKENS)


@dataclass(frozen=True)
class Pages:
    keys: Array  # [pages * PAGE_TOKENS, heads, width]; with a window, the step's rows
    values: Array
    window: int = 0
    rings: tuple[Array, ...] = ()  # of keys and of values: [slots, tokens, heads, width]

    def cells(self, frame: Frame, sequence: np.void, positions: Array) -> Array:
        if self.window:
            return np.asarray(positions - sequence["position"] + sequence["row"])
        return frame.cells(sequence, positions)

    def visible(self, frame: Frame, sequence: np.void) -> tuple[Array, Array, Array]:
        """The positions that any of a sequence's rows see, and their keys and values."""
        start = sequence["position"]
        new = np.arange(start, start + sequence["count"])
        old = np.arange(max(start - self.window + 1, 0) if self.window else 0, start)
        past = np.concatenate([old, new])
        cells = self.cells(frame, sequence, new if self.window else past)
        found = [self.keys[cells], self.values[cells]]
        for i, ring in enumerate(self.rings):
            found[i] = np.concatenate([ring[sequence["slot"], old % ring.shape[1]], found[i]])
        return past, found[0], found[1]


@dataclass(frozen=True)
class Matrix:
    values: Array
    activation: Activation = Activation.SILU
    bias: Array | None = None

    def __getitem__(self, expert: int) -> "Matrix":
        bias = None if self.bias is None else self.bias.reshape(len(self.values), -1)[expert]
        return Matrix(self.values[expert], self.activation, bias)

    def times(self, x: Array) -> Array:
        return np.asarray(x @ self.values.T + (0 if self.bias is None else self.bias))
