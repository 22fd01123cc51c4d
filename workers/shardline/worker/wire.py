"""What an engine and its stages send each other for one step.

Each epoch has sockets of its own and they keep order, so messages need no ids.
"""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import msgspec
import numpy as np

from shardline.kernels.batch import Batch

_DTYPES = {name: t.dtype for name, t in vars(Batch()).items() if isinstance(t, np.ndarray)}
_FOR_LAST_STAGE = {field.name for field in fields(Batch) if field.metadata.get("last_stage")}


class Slice(msgspec.Struct, frozen=True, array_like=True):
    """A moment's work for the tower. With pixels it begins a picture, and gives up any other."""

    id: int
    size: tuple[int, int] = (0, 0)
    pixels: bytes = b""
    dropped: list[int] = []  # pictures whose rows no later step names


class Inputs(msgspec.Struct, frozen=True, array_like=True):
    """An encoder's step: whole inputs, end to end."""

    tokens: bytes  # int32
    types: bytes  # uint8
    lengths: list[int]
    poolings: list[int]  # GGUF's numbers


class Step(msgspec.Struct, frozen=True, array_like=True):
    """A `Batch` on its way. An empty step only asks for a sign of life."""

    tables: dict[str, tuple[bytes, tuple[int, ...]]] = {}  # each one's bytes and shape
    pooled: list[tuple[int, int]] = []  # (start, stop): rows to sum after the final norm
    # Steps of the last stage's drafter, which come first. There need be no other tables.
    passes: list["Step"] = []
    # For the first stage: a picture's id, and the start and stop of its rows in `Batch.pictured`.
    pictures: list[tuple[int, int, int]] = []
    tower: Slice | None = None  # such a step has nothing else, and goes to the first stage only
    inputs: Inputs | None = None
    # The next step is built only from its result, so nobody sleeps while they wait for either.
    urgent: bool = False

    @classmethod
    def of(
        cls, batch: Batch, pooled: list[tuple[int, int]], passes: Iterable["Step"] = ()
    ) -> "Step":
        tables = ((name, getattr(batch, name)) for name in _DTYPES)
        return cls(
            {name: (t.tobytes(), t.shape) for name, t in tables if t.size}, pooled, [*passes]
        )

    def without_outputs(self) -> "Step":
        tables = {name: t for name, t in self.tables.items() if name not in _FOR_LAST_STAGE}
        return Step(tables, pictures=self.pictures)

    def batch(self) -> Batch:
        tables: dict[str, Any] = {
            name: np.ndarray(shape, _DTYPES[name], data)
            for name, (data, shape) in self.tables.items()
        }
        return Batch(**tables, embeddings=bool(self.pooled), urgent=self.urgent)


class StepResult(msgspec.Struct, frozen=True, array_like=True):
    tokens: list[int] = []  # one per output
    # By index in `tokens`: the chosen token's log-probability, the top tokens, and theirs.
    logprobs: dict[int, tuple[float, list[int], list[float]]] = {}
    sums: list[bytes] = []  # float32, one per range in `Step.pooled`, or per input
    drafts: list[list[int]] = []  # the tokens of each of `Step.passes`


class Reply(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Every stage answers every step that it gets, so the engine can tell which one is late."""

    stage: int
    memory_bytes: int
    steps: int = 0  # 1, or 0 for a sign of life or a slice
    busy_seconds: float = 0.0
    link_seconds: float = 0.0
    result: StepResult | None = None  # from the last stage
    encoded: bool | None = None  # for a `Slice`: whether its picture's rows are now there
