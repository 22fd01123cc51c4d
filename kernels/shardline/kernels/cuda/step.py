"""A Batch as the tables of `step.cuh`, and the sizes for which steps are recorded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import PAGE_TOKENS, Batch, Limits
from shardline.kernels.cuda.launch import ceil_div, round_up
from shardline.kernels.cuda.tensors import Floats

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

PREFILL_SPAN_ROWS = 64
_LEAST_SPAN_KEYS = 32
_HEADER_BYTES = 256


@dataclass(frozen=True)
class Bucket:
    """The batches that one recording serves. Rows past a batch's own compute nothing of use."""

    rows: int
    prefill: bool  # whether sequences may have more than one row
    sequences: int  # at most

    @classmethod
    def of(cls, rows: int, prefill: bool, limits: Limits) -> "Bucket":
        rows = padded(max(rows, 8) if prefill else rows)
        return cls(rows, prefill, min(rows, limits.outputs))

    @property
    def prefill_spans(self) -> int:
        return self.rows // PREFILL_SPAN_ROWS + min(self.sequences, self.rows // 2)


@dataclass(frozen=True)
class Frame:
    batch: Batch
    hidden: Floats
    bucket: Bucket
    output_rows: int


def padded(rows: int) -> int:
    if rows <= 16:
        return 1 << (rows - 1).bit_length() if rows else 0
    return round_up(rows, 16 if rows <= 64 else 32 if rows <= 128 else 64 if rows <= 1024 else 128)


class StepTables:
    """The Step at `pointer`, which never moves, and the tables that it points to."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._header = device.allocate(_HEADER_BYTES)
        self._tables: Any = None
        self._capacity = 0
        self.pointer = int(self._header.ptr)
        # Decode attention wants about this many spans in all, and at least one per sequence.
        self.decode_spans = 1

    def upload(self, batch: Batch) -> None:
        sequences = batch.sequences.view(np.int32).reshape(-1, 5)
        decodes = int(np.count_nonzero(sequences[:, 1] == 1))
        decode_spans, first_spans = _decode_spans(sequences[:decodes], self.decode_spans)
        prefill_spans = _prefill_spans(sequences[decodes:])
        tables = [
            *(_rows(batch, sequences), sequences, batch.pages),
            *(decode_spans, first_spans, prefill_spans, batch.outputs, batch.edits, batch.masks),
        ]
        data = np.frombuffer(b"".join(table.tobytes() for table in tables), np.uint8)
        if data.size > self._capacity:
            self._capacity = max(2 * data.size, 1 << 20)
            self._tables = self._device.allocate(self._capacity)
        header, at = [], int(self._tables.ptr)
        for table in tables:
            header.append(at)
            at += table.nbytes
        header += [len(batch.tokens), len(sequences), decodes, len(decode_spans)]
        header += [len(prefill_spans), len(batch.outputs), batch.masks.shape[1]]
        self._device.write(self._tables.ptr, data)
        self._device.write(self.pointer, np.array(header, np.int64))


def _rows(batch: Batch, sequences: NDArray[np.int32]) -> NDArray[np.int32]:
    owners, offsets = _enumerate_runs(sequences[:, 1])
    rows = np.empty((len(owners), 4), np.int32)
    positions = sequences[owners, 2] + offsets
    pages = batch.pages[sequences[owners, 4] + positions // PAGE_TOKENS]
    rows[:, 0], rows[:, 1], rows[:, 3] = batch.tokens, positions, owners
    rows[:, 2] = pages * PAGE_TOKENS + positions % PAGE_TOKENS
    return rows


def _decode_spans(
    sequences: NDArray[np.int32], wanted: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Share `wanted` spans among the sequences by length, and cut each evenly at page borders."""
    lengths = sequences[:, 2].astype(np.int64) + 1
    pages = (lengths + PAGE_TOKENS - 1) // PAGE_TOKENS
    share = lengths * wanted // max(lengths.sum(), _LEAST_SPAN_KEYS * wanted)
    counts = np.maximum(share, 1)
    owners, index = _enumerate_runs(counts)
    spans = _spans_of(sequences, owners)
    pages, cuts = pages[owners], counts[owners]
    spans[:, 4] = index * pages // cuts * PAGE_TOKENS
    spans[:, 5] = np.minimum((index + 1) * pages // cuts * PAGE_TOKENS, lengths[owners])
    first_spans = np.zeros(len(sequences) + 1, np.int32)
    first_spans[1:] = counts.cumsum()
    return spans, first_spans


def _prefill_spans(sequences: NDArray[np.int32]) -> NDArray[np.int32]:
    if not len(sequences):
        return sequences
    counts = np.array([ceil_div(count, PREFILL_SPAN_ROWS) for count in sequences[:, 1].tolist()])
    owners, index = _enumerate_runs(counts)
    spans, skipped = _spans_of(sequences, owners), index * PREFILL_SPAN_ROWS
    spans[:, 0] += skipped
    spans[:, 1] = np.minimum(spans[:, 1] - skipped, PREFILL_SPAN_ROWS)
    spans[:, 2] += skipped
    spans[:, 5] = spans[:, 2] + spans[:, 1]
    return spans


def _spans_of(sequences: NDArray[np.int32], owners: NDArray[np.intp]) -> NDArray[np.int32]:
    """A Span per owner that has its row, count, position and pages."""
    spans = np.zeros((len(owners), 6), np.int32)
    spans[:, :3], spans[:, 3] = sequences[owners, :3], sequences[owners, 4]
    return spans


def _enumerate_runs(counts: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For runs of these lengths laid end to end: each item's run, and its place in the run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
