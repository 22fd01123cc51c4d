"""A Batch as the tables of `step.cuh`, and the sizes for which steps are recorded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import PAGE_TOKENS, Batch, Limits
from shardline.kernels.cuda.launch import round_up
from shardline.kernels.cuda.tensors import Floats

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

PREFILL_SPAN_ROWS = 64
_MOST_CUT_ROWS = 256  # a step with more fills the device without cutting prompts along their keys
_LEAST_DECODE_KEYS, _LEAST_PREFILL_KEYS = 32, 256  # in a span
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
    def cuts_prefill(self) -> bool:
        return self.prefill and self.rows <= _MOST_CUT_ROWS

    @property
    def prefill_spans(self) -> int:
        """At most, before any cut along the keys."""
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
        # How many spans of each kind fill the device. Attention sets these as it is recorded.
        self.decode_spans = self.prefill_spans = 1

    def upload(self, batch: Batch, bucket: Bucket) -> None:
        sequences = batch.sequences.view(np.int32).reshape(-1, 5)
        decodes = int(np.count_nonzero(sequences[:, 1] == 1))
        spans = _cut_rows(sequences)
        decode_spans, parts = _cut_keys(spans[:decodes], self.decode_spans, _LEAST_DECODE_KEYS, 0)
        prefill_spans = spans[decodes:]
        if bucket.cuts_prefill:
            cut = self.prefill_spans, _LEAST_PREFILL_KEYS, len(decode_spans)
            prefill_spans, prefill_parts = _cut_keys(prefill_spans, *cut)
            parts = np.concatenate([parts, prefill_parts])
        tables = [
            *(_rows(batch, sequences), sequences, batch.pages),
            *(decode_spans, prefill_spans, parts, *_own_edits(batch), batch.masks),
        ]
        data = np.frombuffer(b"".join(table.tobytes() for table in tables), np.uint8)
        if data.size > self._capacity:
            self._capacity = max(2 * data.size, 1 << 20)
            self._tables = self._device.allocate(self._capacity)
        header, at = [], int(self._tables.ptr)
        for table in tables:
            header.append(at)
            at += table.nbytes
        header += [len(batch.tokens), len(sequences), len(parts), len(decode_spans)]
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


def _own_edits(batch: Batch) -> tuple[NDArray[np.void], NDArray[np.void]]:
    """The outputs and their edits, with no edit shared: the sampler uses each as scratch."""
    if not len(batch.edits):
        return batch.outputs, batch.edits
    outputs = batch.outputs.copy()
    owners, index = _enumerate_runs(outputs["num_edits"])
    outputs["edits"] = outputs["num_edits"].cumsum() - outputs["num_edits"]
    return outputs, batch.edits[batch.outputs["edits"][owners] + index]


def _cut_rows(sequences: NDArray[np.int32]) -> NDArray[np.int32]:
    """Spans of up to PREFILL_SPAN_ROWS rows, each with all the keys that it may see."""
    owners, index = _enumerate_runs(-(-sequences[:, 1] // PREFILL_SPAN_ROWS))
    (row, count, position, _, pages), skipped = sequences[owners].T, index * PREFILL_SPAN_ROWS
    spans = np.zeros((len(owners), 7), np.int32)
    spans[:, 0], spans[:, 1] = row + skipped, np.minimum(count - skipped, PREFILL_SPAN_ROWS)
    spans[:, 2], spans[:, 3] = position + skipped, pages
    spans[:, 5] = spans[:, 2] + spans[:, 1]
    return spans


def _cut_keys(
    whole: NDArray[np.int32], wanted: int, least_keys: int, first_part: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Share `wanted` pieces among the spans by length, and cut each evenly at page borders.

    Returns the pieces, at least one per span, and the Parts of every row.
    """
    rows, ends = whole[:, 1], whole[:, 5].astype(np.int64)
    pieces = np.maximum(ends * wanted // max(ends.sum(), least_keys * wanted), 1)
    firsts = first_part + (rows * pieces).cumsum() - rows * pieces

    owners, index = _enumerate_runs(pieces)
    spans, pages, cuts = whole[owners], -(-ends[owners] // PAGE_TOKENS), pieces[owners]
    spans[:, 4] = index * pages // cuts * PAGE_TOKENS
    spans[:, 5] = np.minimum((index + 1) * pages // cuts * PAGE_TOKENS, spans[:, 5])
    spans[:, 6] = firsts[owners] + index * spans[:, 1]

    owners, index = _enumerate_runs(rows)
    parts = np.empty((len(owners), 3), np.int32)
    parts[:, 0], parts[:, 1], parts[:, 2] = firsts[owners] + index, rows[owners], pieces[owners]
    return spans, parts


def _enumerate_runs(counts: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For runs of these lengths laid end to end: each item's run, and its place in the run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
