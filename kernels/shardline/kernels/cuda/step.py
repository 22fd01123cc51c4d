"""A Batch as the tables of `records.py`, and the sizes for which steps are recorded."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.backend import MOST_ATTENTION_KINDS
from shardline.kernels.batch import PAGE_TOKENS, Batch, Ints, Limits, Records
from shardline.kernels.cuda.launch import round_up
from shardline.kernels.cuda.records import Row, Step
from shardline.kernels.cuda.spans import SpanCutter, enumerate_runs, find_shared_starts
from shardline.kernels.cuda.tensors import Floats
from shardline.kernels.records import codes, packer

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

_MOST_CUT_ROWS = 256  # a step with more fills the device without cutting prompts along their keys
_MOST_BRIEF_ROWS = 8
ROW = np.dtype(codes(Row))
_STEP = packer(Step)
_HEADER_BYTES = MOST_ATTENTION_KINDS * _STEP.size
_NEAR_BYTES = 256 << 10  # of tables, which go to the device in one copy with the header


@dataclass(frozen=True)
class Bucket:
    """The batches that one recording serves. Rows past a batch's own compute nothing of use."""

    rows: int
    prefill: bool  # whether sequences may have more than one row, or share their starts
    sequences: int  # at most

    @classmethod
    def of(cls, rows: int, prefill: bool, limits: Limits) -> "Bucket":
        rows = padded(max(rows, 4) if prefill else rows)
        return cls(rows, prefill, min(rows, limits.sequences))

    @classmethod
    def all_of(cls, limits: Limits) -> list["Bucket"]:
        sizes = sorted({padded(rows) for rows in range(1, cls.most_rows(limits) + 1)})
        decodes = [
            cls.of(rows, False, limits) for rows in sizes if rows <= padded(limits.sequences)
        ]
        return [*decodes, *dict.fromkeys(cls.of(rows, True, limits) for rows in sizes)]

    @staticmethod
    def most_rows(limits: Limits) -> int:
        return max(limits.step_tokens, _MOST_BRIEF_ROWS + 1 if limits.picture_parts else 0)

    @property
    def takes_features(self) -> bool:
        """Steps of decodes and of drafts are spared the launches for them."""
        return self.prefill and not self.is_brief

    @property
    def is_brief(self) -> bool:
        """Whether all its attention is decoding's, as suits a draft."""
        return self.prefill and self.rows <= _MOST_BRIEF_ROWS

    @property
    def cuts_prefill(self) -> bool:
        return self.prefill and self.rows <= _MOST_CUT_ROWS


@dataclass(frozen=True)
class Frame:
    batch: Batch
    hidden: Floats
    bucket: Bucket
    output_rows: int


def padded(rows: int) -> int:
    if rows <= 16:
        return 1 << (rows - 1).bit_length() if rows else 0
    if rows > 2048:
        return round_up(rows, 512)
    return round_up(rows, 16 if rows <= 64 else 32 if rows <= 128 else 64 if rows <= 1024 else 128)


class StepTables:
    """The Step at `pointer`, which never moves, and the tables that it points to."""

    def __init__(self, device: "Device", feature_bytes: int = 0) -> None:
        self._device = device
        self._memory = device.allocate(_HEADER_BYTES + _NEAR_BYTES)
        self._far: Any = None  # for tables that do not fit there
        self._capacity = 0
        self.pointer = int(self._memory.ptr)
        self._cutters: list[SpanCutter] = []
        self.features: Any = device.allocate(feature_bytes) if feature_bytes else None

    def add_kind(self, cutter: SpanCutter) -> int:
        """Returns the address of a Step that has this cutter's spans."""
        assert len(self._cutters) < MOST_ATTENTION_KINDS
        self._cutters.append(cutter)
        return self.pointer + (len(self._cutters) - 1) * _STEP.size

    def upload(self, batch: Batch, limits: Limits) -> Bucket:
        rows, shared = len(batch.tokens), find_shared_starts(batch)
        bucket = Bucket.of(rows, rows > len(batch.sequences) or bool(shared), limits)
        if len(batch.pictured):
            bucket = Bucket.of(max(rows, _MOST_BRIEF_ROWS + 1), True, limits)
        how = shared, bucket.cuts_prefill, bucket.is_brief
        kinds = [cutter.cut(batch, *how) for cutter in self._cutters or [SpanCutter()]]
        outputs, edits = _own_edits(batch)
        kept = _kept_rows(batch)
        tables: dict[str, NDArray[Any]] = {
            "rows": _rows(batch),
            "sequences": batch.sequences,
            "pages": batch.pages,
            "outputs": outputs,
            "edits": edits,
            "masks": batch.masks,
            "filters": batch.filters,
            "repeats": batch.repeats,
            "kept": kept,
        }
        if len(batch.places):
            tables |= {"places": batch.places, "pictured": batch.pictured}
            if self.features and batch.features.size:
                self._device.write(self.features.ptr, batch.features)
        near, addresses = self._place([*tables.values(), *chain(*kinds)])
        common = dict(zip(tables, addresses, strict=False))
        steps = (
            Step(
                **common,
                **dict(zip(spans._fields, addresses, strict=False)),
                num_rows=rows,
                num_sequences=len(batch.sequences),
                num_merged=len(spans.parts),
                num_decode_spans=len(spans.decode_spans),
                num_prefill_spans=len(spans.prefill_spans),
                num_outputs=len(outputs),
                mask_words=batch.masks.shape[1],
                num_pictured=len(batch.pictured),
                num_kept=len(kept),
            )
            for spans in kinds
        )
        packed = b"".join(_STEP.pack(*step) for step in steps).ljust(_HEADER_BYTES, b"\0")
        self._device.write(self.pointer, np.frombuffer(packed + near, np.uint8))
        return bucket

    def _place(self, tables: list[NDArray[Any]]) -> tuple[bytes, Iterator[int]]:
        """Lay the tables end to end. Returns what must follow the header, and their addresses."""
        data, start = b"".join(table.tobytes() for table in tables), self.pointer + _HEADER_BYTES
        if len(data) > _NEAR_BYTES:
            if len(data) > self._capacity:
                self._capacity = 2 * len(data)
                self._far = self._device.allocate(self._capacity)
            self._device.write(self._far.ptr, np.frombuffer(data, np.uint8))
            data, start = b"", int(self._far.ptr)
        return data, accumulate((table.nbytes for table in tables), initial=start)


def _rows(batch: Batch) -> Records:
    sequences = batch.sequences
    owners, offsets = enumerate_runs(sequences["count"])
    positions = sequences["position"][owners] + offsets
    pages = batch.pages[sequences["pages"][owners] + positions // PAGE_TOKENS]
    rows = np.empty(len(owners), ROW)
    rows["token"], rows["position"], rows["sequence"] = batch.tokens, positions, owners
    rows["cell"] = pages * PAGE_TOKENS + positions % PAGE_TOKENS
    rows["ends_chunk"] = (offsets > 0) & (offsets + 1 == sequences["count"][owners])
    return rows


def _kept_rows(batch: Batch) -> Ints:
    """Each once, though several outputs may name it."""
    rows = range(len(batch.tokens)) if batch.embeddings else {*batch.outputs["row"].tolist()}
    return np.fromiter(rows, np.int32)


def _own_edits(batch: Batch) -> tuple[Records, Records]:
    """The outputs and their edits, with no edit shared: the sampler uses each as scratch."""
    if not len(batch.edits):
        return batch.outputs, batch.edits
    outputs = batch.outputs.copy()
    owners, index = enumerate_runs(outputs["num_edits"])
    outputs["edits"] = outputs["num_edits"].cumsum() - outputs["num_edits"]
    return outputs, batch.edits[batch.outputs["edits"][owners] + index]
