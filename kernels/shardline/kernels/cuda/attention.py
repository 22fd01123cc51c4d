"""The KV pool, and the launches that write and read it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardline.kernels.backend import Rope
from shardline.kernels.batch import PAGE_TOKENS
from shardline.kernels.caches import ring_pages, scratch_pages
from shardline.kernels.cuda.launch import Argument, Module, ceil_div
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.spans import SpanCutter
from shardline.kernels.cuda.step import Bucket, StepTables
from shardline.kernels.cuda.tensors import NO_FLOATS, Arena, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.cuda.wgmma import WIDE_EXTRA_BYTES, WIDE_THREADS
from shardline.kernels.records import WINDOW_SLACK

_STORE_WARPS, _RESIDENT_STORE_WARPS = 4, 32
_MERGE_WARP_BYTES = 4 * (128 + 2)
_DECODE_STAGES = 4  # even if fewer blocks then fit
_BLOCK_BYTES = 1024  # of shared memory, which the driver takes for each
_WIDE_ROWS = 128  # in a block of `wide_attention.cu`


@dataclass(frozen=True)
class PageShape:
    """Of one layer's pool; see `pages.cuh`."""

    heads: int
    key_width: int
    value_width: int
    latent: bool
    key_bits: int
    value_bits: int
    window: int = 0
    whole_pictures: bool = False

    @property
    def page_bytes(self) -> int:
        keys = _row_bytes(self.key_width, self.key_bits)
        values = 0 if self.latent else _row_bytes(self.value_width, self.value_bits)
        return PAGE_TOKENS * self.heads * (keys + values)

    def module(self, file: str, **macros: int) -> Module:
        shape = {name.upper(): value for name, value in vars(self).items() if name != "heads"}
        return Module.of(file, **shape, RING_PAGES=ring_pages(self.window), **macros)


def _row_bytes(width: int, bits: int) -> int:
    return width * bits // 8 + (2 * width // 32 if bits < 16 else 0)


def _most_row_warps(shape: PageShape) -> int:
    """In a decoding block."""
    return 4 if shape.key_width <= 128 else 2 if shape.latent or shape.key_width <= 256 else 1


@dataclass(frozen=True)
class Pages:
    memory: Any
    shape: PageShape


@dataclass(frozen=True)
class Queries:
    """Halves, [rows, heads, key width]."""

    pointer: int
    rows: int
    heads: int


@dataclass(frozen=True)
class _Tiling:
    """The macros of `attention.cu`."""

    row_warps: int
    row_tiles: int
    value_warps: int
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    def shared_bytes(self, shape: PageShape) -> int:
        key, value = shape.key_width + 8, (shape.value_width + 8) * (not shape.latent)
        scores = 4 * self.rows * self.keys * self.value_warps * (self.value_warps > 1)
        return 2 * (self.rows * key + self.stages * self.keys * (key + value)) + scores


class Attention:
    def __init__(self, recorder: Recorder, tables: StepTables, tuning: Tuning) -> None:
        self._recorder, self._tables, self._tuning = recorder, tables, tuning
        self._kinds: dict[tuple[PageShape, int], tuple[SpanCutter, int]] = {}  # with its Step
        self.chunks = Arena()  # the pages that long chunks begin, for one window at a time

    def store(
        self,
        pages: Pages,
        heads: tuple[Floats, Floats | None, Floats | None, Floats | None],
        gains: Sequence[int],
        epsilon: float,
        rope: Rope,
    ) -> Queries:
        """`heads` are q, its turned part if that is separate, k, and v or k's turned part.

        `gains` are those of q, k and v, as far as they go.
        """
        recorder, shape, q = self._recorder, pages.shape, heads[0]
        count = q.width // shape.value_width
        queries = Queries(recorder.arena.take(2 * q.rows * count * shape.key_width), q.rows, count)
        # With heads to spare, a warp takes several, which share the row's tables and sines.
        many = q.rows * count >= 2 * _RESIDENT_STORE_WARPS * recorder.target.multiprocessors
        run = self._tuning.store_heads if many and shape.key_width <= 128 else 1
        cached = 0 if heads[2] is None else 1 if shape.latent else 2
        warps = ceil_div(count, run) + cached * ceil_div(shape.heads, run)
        down, across = rope.sections
        sections = {"DOWN": down, "ACROSS": across} if down or across else {}
        recorder.launch(
            shape.module("store.cu", RUN=run, **sections),
            "store",
            (q.rows, ceil_div(warps, _STORE_WARPS), 1),
            32 * _STORE_WARPS,
            queries.pointer,
            self._pool(pages, q.rows),
            *(x.argument if x else NO_FLOATS for x in heads),
            tuple([*gains, 0, 0, 0][:3]),
            float(epsilon),
            (rope.frequencies.ptr, rope.pairs, rope.adjacent, rope.period),
            float(rope.magnitude),
            float(rope.temperature),
            count,
            recorder.step,
        )
        return queries

    def attend(
        self,
        bucket: Bucket,
        q: Queries,
        pages: Pages,
        scale: float,
        gate: Floats | None,
        sinks: int,
    ) -> Operand:
        recorder, shape = self._recorder, pages.shape
        group, width = q.heads // shape.heads, shape.value_width
        prefill = None
        if not self._is_wide(shape):
            prefill = self._first_to_fit(self._prefill_tilings(shape), shape)
        cutter, step = self._kind(shape, group, prefill)
        prefill_blocks = ceil_div(cutter.span_rows * group, prefill.rows if prefill else _WIDE_ROWS)

        several = min(bucket.rows, cutter.brief_rows) if bucket.is_brief else 1
        decode = self._first_to_fit(self._decode_tilings(shape, several * group), shape)
        has_prompts = bucket.prefill and not bucket.is_brief

        # In a brief step, a row may have a span of its own and one of a shared start.
        decode_spans = cutter.decode_spans + (
            2 * bucket.rows if bucket.is_brief else bucket.sequences
        )
        parts = several * decode_spans
        merged_rows = bucket.rows if bucket.cuts_prefill else bucket.sequences
        if has_prompts:
            parts += merged_rows + cutter.prefill_spans * cutter.span_rows
        out, take = recorder.new_operand(q.rows, q.heads * width), recorder.arena.take
        result = out.argument, gate.argument if gate else NO_FLOATS, sinks
        partials = take(4 * parts * q.heads * width), take(8 * parts * q.heads)
        arguments = (
            *(result, partials, q.pointer, self._pool(pages, q.rows), q.heads),
            *(scale * math.log2(math.e), step),
        )

        def launch(tiling: _Tiling, blocks: int, spans: int, **more: int) -> Module:
            macros = {name.upper(): value for name, value in vars(tiling).items()}
            module = shape.module("attention.cu", **macros, **more, SINKS=sinks != 0)
            grid, warps = (shape.heads, blocks, spans), tiling.row_warps * tiling.value_warps
            size = tiling.shared_bytes(shape)
            recorder.launch(module, "attend", grid, 32 * warps, *arguments, shared_bytes=size)
            return module

        if has_prompts and prefill:
            spans = bucket.rows // cutter.span_rows + min(bucket.sequences, bucket.rows // 2)
            launch(
                prefill, prefill_blocks, spans + cutter.prefill_spans, DECODE=0, SECOND=0, SEVERAL=0
            )
        elif has_prompts:
            self._launch_wide(shape, sinks != 0, *arguments, prefill_blocks)
        blocks, kind = ceil_div(several * group, decode.rows), {"SEVERAL": bucket.is_brief}
        module = launch(decode, blocks, decode_spans, DECODE=1, SECOND=has_prompts, **kind)
        warps = min(max(cutter.decode_spans // bucket.sequences // 4, 1), 8)
        together = 1 if merged_rows * q.heads <= recorder.target.multiprocessors else 8 // warps
        recorder.launch(
            *(module, "merge", (merged_rows, ceil_div(q.heads, together), ceil_div(width, 128))),
            *(32 * warps * together, result, partials, q.heads, warps, step),
            shared_bytes=_MERGE_WARP_BYTES * warps * together,
        )
        return out

    def slide(self, bucket: Bucket, pages: Pages) -> None:
        if bucket.prefill and bucket.rows > WINDOW_SLACK:
            recorder, shape = self._recorder, pages.shape
            grid = ceil_div(bucket.rows, PAGE_TOKENS), shape.heads, 1
            pool = self._pool(pages, bucket.rows)
            module = shape.module("store.cu", RUN=1)
            recorder.launch(module, "slide", grid, 256, pool, recorder.step)

    def _pool(self, pages: Pages, rows: int) -> Argument:
        shape, scratch = pages.shape, 0
        if shape.window:
            self.chunks.release()
            scratch = self.chunks.take(scratch_pages(rows) * shape.page_bytes)
        return pages.memory.ptr, shape.heads, scratch

    def _kind(
        self, shape: PageShape, group: int, prefill: _Tiling | None
    ) -> tuple[SpanCutter, int]:
        """A prefill span and KV head get the fewest blocks that they nearly fill."""
        if (shape, group) not in self._kinds:
            rows = prefill.rows if prefill else _WIDE_ROWS
            blocks = next(n for n in itertools.count(1) if n * rows % group <= n * rows // 16)
            per_head = self._recorder.target.multiprocessors / shape.heads
            cutter = SpanCutter(
                decode_spans=max(int(self._resident(shape) * per_head), 1),
                prefill_spans=max(int((2 if prefill else 1) * per_head / blocks), 1),
                span_rows=blocks * rows // group,
                brief_rows=max(16 * _most_row_warps(shape) // group, 1),
                window=shape.window,
            )
            self._kinds[shape, group] = cutter, self._tables.add_kind(cutter)
        return self._kinds[shape, group]

    def _resident(self, shape: PageShape) -> int:
        """Decoding blocks on a multiprocessor. Those of wider heads are larger."""
        halves = (shape.key_width > 128) + (shape.value_width > 256 and not shape.latent)
        return max(self._tuning.decode_blocks_per_multiprocessor >> halves, 1)

    def _is_wide(self, shape: PageShape) -> bool:
        plain = not shape.latent and shape.key_bits == shape.value_bits == 16
        fits = shape.key_width == shape.value_width in (64, 128, 192, 256)
        return self._recorder.target.warpgroups and plain and fits

    def _launch_wide(self, shape: PageShape, sinks: bool, *arguments: Argument) -> None:
        recorder, width = self._recorder, shape.key_width
        # With a window of 128, a block's keys are little more than one tile of that size.
        keys, stages = 128 if width <= 128 and not 0 < shape.window <= 128 else 80, 2
        module = shape.module("wide_attention.cu", KEYS=keys, STAGES=stages, DECODE=0, SINKS=sinks)
        size = 2 * width * (_WIDE_ROWS + 2 * stages * keys) + WIDE_EXTRA_BYTES
        grid = recorder.target.multiprocessors, 1, 1
        recorder.launch(module, "attend", grid, WIDE_THREADS, *arguments, shared_bytes=size)

    def _first_to_fit(self, tilings: Iterator[_Tiling], shape: PageShape) -> _Tiling:
        room = self._recorder.target.shared_bytes
        return next(tiling for tiling in tilings if tiling.shared_bytes(shape) <= room)

    def _decode_tilings(self, shape: PageShape, rows: int) -> Iterator[_Tiling]:
        value_warps = shape.value_width // 128 if shape.value_width % 128 == 0 else 1
        keys = 32 if shape.key_width <= 64 else 16
        row_warps = min(ceil_div(rows, 16), _most_row_warps(shape))
        target, tiling = self._recorder.target, _Tiling(row_warps, 1, value_warps, keys, 0)
        # Blocks of `merge` that found no room would pile up where it first comes free.
        merging = 8 * _MERGE_WARP_BYTES + _BLOCK_BYTES if target.hopper else 0
        for stages in range(self._tuning.decode_most_stages, 1, -1):
            tiling = replace(tiling, stages=stages)
            # Blocks that fill a multiprocessor's shared memory also spread evenly over the device.
            needed = self._resident(shape) * (tiling.shared_bytes(shape) + _BLOCK_BYTES)
            if needed + merging <= target.shared_bytes or stages <= _DECODE_STAGES - shape.latent:
                yield tiling

    def _prefill_tilings(self, shape: PageShape) -> Iterator[_Tiling]:
        """The best first. A warp's sums and scores must fit in its registers."""
        t = self._tuning
        if shape.value_width <= 128:
            yield _Tiling(t.prefill_row_warps, t.prefill_row_tiles, 1, t.prefill_keys, 2)
            yield _Tiling(4, 2, 1, 32, 2)
        value_warps = ceil_div(shape.value_width, 256)
        yield _Tiling(8 // value_warps, 1, value_warps, 32, 2)
        yield _Tiling(4 // value_warps, 1, value_warps, 16, 2)
        yield _Tiling(1, 1, value_warps, 16, 2)
