"""What one step computes and what it returns, as host arrays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardline.kernels import records
from shardline.kernels.records import LAST_SAMPLE as LAST_SAMPLE
from shardline.kernels.records import NO_TOKEN as NO_TOKEN
from shardline.kernels.records import PAGE_TOKENS as PAGE_TOKENS
from shardline.kernels.records import REMEMBERED as REMEMBERED

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Records = NDArray[np.void]

SEQUENCE = np.dtype(records.codes(records.Sequence))
PLACE = np.dtype(records.codes(records.Place))
OUTPUT = np.dtype(records.codes(records.Output))
EDIT = np.dtype(records.codes(records.Edit))
FILTER = np.dtype(records.codes(records.Filter))
REPEAT = np.dtype(records.codes(records.Repeat))
CANDIDATE = np.dtype(records.codes(records.Candidate))

KV_BITS = {"f16": 16, "q8_0": 8, "q4_0": 4}  # below 16, every 32 values share a half as their scale

MOST_DRAFTS = PAGE_TOKENS - 1  # what a trail can take back
MOST_RECURRENT_DRAFTS = 7  # so that replayed and new rows fit one pass of a recurrence

_LAST_STAGE = {"last_stage": True}  # marks a table that no other stage is sent


@dataclass(frozen=True)
class Limits:
    """The most that a stage is ever asked for. It sizes caches and buffers from these."""

    step_tokens: int  # rows in a batch
    outputs: int  # rows of logits in a batch
    pages: int  # page ids are 0 .. pages - 1
    slots: int  # slot ids are 0 .. slots - 1
    context: int  # tokens in a sequence
    kv_type: str = "f16"  # one of KV_BITS, or the keys' and the values' as in "q8_0/q4_0"
    snapshot_pages: int = 0  # that hold a slot's state; 0 if slots have none
    host_pages: int = 0  # further pages, in host memory, which only moves may name
    drafts: int = 0  # tokens that a sequence may have to take back
    picture_parts: int = 0  # of a picture's row, each as wide as the residual stream
    whole_pictures: bool = False  # whether a `Place.sight` may lie past the row's own key

    @property
    def remembered(self) -> int:
        """Sampled tokens that the device keeps."""
        return self.slots * (1 + self.drafts)

    def journal_rows(self, shared: bool) -> int:
        """Of a ring by position. Where threads share it, a step must not write what it reads."""
        return 2 * self.drafts + 1 if shared and self.drafts else self.drafts

    @property
    def kv_bits(self) -> tuple[int, int]:
        """Of a cached key's values, and of a cached value's."""
        types = self.kv_type.split("/")
        return KV_BITS[types[0]], KV_BITS[types[-1]]

    @property
    def sequences(self) -> int:
        """In a batch. Each may ask for an output."""
        return self.outputs


class MoveKind(IntEnum):
    SAVE = 0  # a slot's state into `Limits.snapshot_pages` pages
    LOAD = 1  # such pages into a slot
    COPY = 2  # each page of the first half to its like in the second


class Move(NamedTuple):
    """It names no page twice. Any page may be on the host."""

    kind: int
    slot: int
    pages: Ints


def _empty(dtype: DTypeLike, dimensions: int = 1) -> Callable[[], NDArray[Any]]:
    """Every step makes a batch on each side of the wire, so all share one."""
    return repeat(np.empty((0,) * dimensions, dtype)).__next__


@dataclass(frozen=True)
class Batch:
    """The work of one step. Sequences of one row come before all longer ones."""

    tokens: Ints = field(default_factory=_empty(np.int32))
    sequences: Records = field(default_factory=_empty(SEQUENCE))
    pages: Ints = field(default_factory=_empty(np.int32))
    outputs: Records = field(default_factory=_empty(OUTPUT), metadata=_LAST_STAGE)
    edits: Records = field(default_factory=_empty(EDIT), metadata=_LAST_STAGE)
    filters: Records = field(default_factory=_empty(FILTER), metadata=_LAST_STAGE)
    repeats: Records = field(default_factory=_empty(REPEAT), metadata=_LAST_STAGE)
    # [masks, ceil(vocabulary / 32)]: bit t % 32 of word t // 32 allows token t.
    masks: Ints = field(default_factory=_empty(np.int32, 2), metadata=_LAST_STAGE)
    # [moves, 3]: each one's kind, slot, and number of pages in `moved`. They act as if made in
    # order, before anything else.
    moves: Ints = field(default_factory=_empty(np.int32, 2))
    moved: Ints = field(default_factory=_empty(np.int32))
    places: Records = field(default_factory=_empty(PLACE))  # of all rows, or none if all are plain
    pictured: Ints = field(default_factory=_empty(np.int32))  # the rows that are a picture's
    # Their values, [pictured, picture_parts * hidden]. A stage that needs them fills this in.
    features: Floats = field(default_factory=_empty(np.float32, 2))
    # Whether the last stage also returns every row after the final norm.
    embeddings: bool = False
    urgent: bool = False  # whether its outputs are worth a core that spins until they come

    def each_move(self) -> Iterator[Move]:
        start = 0
        for kind, slot, count in self.moves.tolist():
            yield Move(kind, slot, self.moved[start : start + count])
            start += count


@dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities at one row, before any bias, mask or sampler."""

    chosen: float
    top_tokens: Ints  # most likely first
    top_logprobs: Floats


@dataclass(frozen=True)
class Outputs:
    """One token per record of `Batch.outputs`."""

    tokens: Ints
    logprobs: dict[int, Logprobs]  # by index in `tokens`, where a report was asked for
