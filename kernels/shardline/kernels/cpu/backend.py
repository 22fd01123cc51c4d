"""The CPU back end: it loads weights, owns the caches, and runs steps on the calling thread."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import psutil

from shardline.kernels.backend import Activation, Forward, Norm
from shardline.kernels.batch import (
    CANDIDATE,
    NO_TOKEN,
    OUTPUT,
    PAGE_TOKENS,
    Batch,
    Floats,
    Limits,
    Logprobs,
    Outputs,
    Records,
)
from shardline.kernels.caches import CacheMap, CacheSizes, Region, ring_pages
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.matrix import load_matrix, tiled_bytes
from shardline.kernels.cpu.ops import CpuOps
from shardline.kernels.cpu.program import Program, pack
from shardline.kernels.cpu.structs import (
    BLOCK,
    READ_PAST_BYTES,
    Bytes,
    Journal,
    Matrix,
    Pages,
    Slots,
    Step,
    Tensor,
    Trail,
    Vector,
)
from shardline.kernels.weight import Weight


@dataclass(frozen=True)
class Frame:
    batch: Batch
    hidden: Tensor
    reports: Records  # [outputs, 1 + alternatives]: the chosen token comes first


class CpuBackend(CpuOps):
    # Matrices lie side by side in slabs, so that those under 2 MB are in huge pages too.
    slab_bytes = 64 << 20

    def __init__(
        self, limits: Limits, hidden: int, threads: int, library: Library | None = None
    ) -> None:
        super().__init__(library or Library(), limits, threads)
        self._team = self._library.open_team(self, threads)
        self._last_samples = self._library.keep(np.zeros(limits.remembered, np.int32))
        self._set_up(limits, hidden)

    def _set_up(self, limits: Limits, hidden: int) -> None:
        """All that a sibling has of its own."""
        self._hidden_memory = self._library.reserve(limits.step_tokens * hidden * 4)
        self._hidden = Tensor(self._hidden_memory, None, hidden)
        self._slab: Bytes = np.empty(0, np.uint8)  # the part that no matrix has taken
        self._reserve = partial(_reserve, self._library)
        self._caches = CacheMap(limits, self._reserve)

    def matrix(self, weight: Weight, on_host: bool = False) -> Matrix:
        size = tiled_bytes(self._library, weight)
        if size > len(self._slab):
            self._slab = self._library.reserve(max(size, self.slab_bytes), dense=True)
        data, self._slab = self._slab[:size], self._slab[-(-size // 64) * 64 :]
        return load_matrix(self._library, self._team, weight, data)

    def finish(self, matrix: Matrix, activation: Activation, bias: Floats | None) -> Matrix:
        kept = None if bias is None else self.vector(bias).values
        return replace(matrix, activation=activation, bias=kept)

    def vector(self, values: Floats) -> Vector:
        return Vector(self._library.keep(np.asarray(values, np.float32).ravel()))

    def taps(self, values: Floats) -> Vector:
        return self.vector(values.reshape(-1, 4).T)

    def pages(
        self,
        heads: int,
        key_width: int,
        value_width: int,
        latent: bool,
        on_host: bool = False,
        window: int = 0,
    ) -> Pages:
        key_bits, value_bits = self._limits.kv_bits
        bits = key_bits, key_bits if latent else value_bits
        keys = _cached_bytes(key_width, key_bits)
        values = 0 if latent else _cached_bytes(value_width, value_bits)
        page_bytes = heads * PAGE_TOKENS * (keys + values)
        ring = ring_pages(window) if window else 0
        count = self._limits.slots * ring if window else self._limits.pages
        pool = self._reserve(count * page_bytes + READ_PAST_BYTES)
        if window:
            self._caches.add_state(pool, ring * page_bytes)
        else:
            self._caches.add_pool(pool, page_bytes)
        return Pages(pool.owner, heads, key_width, value_width, keys, values, *bits, window, ring)

    def slots(self, floats: int, on_host: bool = False) -> Slots:
        state = self._reserve(self._limits.slots * floats * 4)
        self._caches.add_state(state, 4 * floats)
        return Slots(state.owner, floats)

    def journal(self, floats: int, shared: bool, on_host: bool = False) -> Journal:
        rows = self._limits.journal_rows(shared)
        data = self._library.reserve(4 * self._limits.slots * rows * floats) if rows else None
        return Journal(data, rows, floats)

    def trail(self) -> Trail:
        width = self._hidden.width
        page_ends = self._reserve(self._limits.pages * 4 * width)
        self._caches.add_pool(page_ends, 4 * width)
        return Trail(self.slots(PAGE_TOKENS * width).data, page_ends.owner)

    @property
    def limits(self) -> Limits:
        return self._limits

    def sibling(self, limits: Limits, hidden: int) -> "CpuBackend":
        other = copy(self)
        CpuOps.__init__(other, self._library, limits, self._threads)
        other._set_up(limits, hidden)
        return other

    def cache_sizes(self) -> CacheSizes:
        return self._caches.sizes

    def prepare(self, forward: Forward, progress: Callable[[], None]) -> Forward:
        self._caches.pad(self._reserve)
        frames = (self.upload(Batch(outputs=np.zeros(count, OUTPUT))) for count in (0, 1))
        programs = [self._record(partial(forward, frame)) for frame in frames]
        return lambda frame: self._execute(programs[len(frame.batch.outputs) > 0], frame)

    def memory_bytes(self) -> int:
        """The process's resident memory, since only the system knows what has been committed."""
        return psutil.Process().memory_info().rss

    def upload(self, batch: Batch) -> Frame:
        alternatives = max([0, *batch.outputs["num_logprobs"].tolist()])
        reports = np.empty((len(batch.outputs), 1 + alternatives), CANDIDATE)
        frame = Frame(batch, self._hidden, reports)
        if len(batch.moves):
            moves = Program(self._library)
            for runs in map(self._caches.runs, batch.each_move()):
                moves.add("copy_runs", runs, len(runs))
            self._execute(moves, frame)
        return frame

    def write(self, frame: Frame, hidden: Floats) -> None:
        self._hidden_rows(frame)[:] = hidden

    def read(self, frame: Frame, norm: Norm | None = None) -> Callable[[], Floats]:
        rows = self._hidden_rows(frame).copy()
        if norm:
            own = Tensor(rows.view(np.uint8), None, self._hidden.width)
            self._execute(self._record(lambda: self._norm_into(own, own, norm)), frame)
        return lambda: rows

    def outputs(self, frame: Frame) -> Callable[[], Outputs]:
        tokens, values = frame.reports["token"], frame.reports["value"]
        logprobs = {
            i: Logprobs(float(values[i, 0]), tokens[i, 1 : 1 + count], values[i, 1 : 1 + count])
            for i, count in enumerate(frame.batch.outputs["num_logprobs"].tolist())
            if count >= 0 and tokens[i, 0] != NO_TOKEN
        }
        return lambda: Outputs(tokens[:, 0].copy(), logprobs)

    def _hidden_rows(self, frame: Frame) -> Floats:
        rows = self._hidden_memory.view(np.float32).reshape(-1, self._hidden.width)
        return rows[: len(frame.batch.tokens)]

    def _execute(self, program: Program, frame: Frame) -> None:
        batch = frame.batch
        step = Step(
            team=self._team,
            last_samples=self._last_samples,
            rows=len(batch.tokens),
            num_sequences=len(batch.sequences),
            num_outputs=len(batch.outputs),
            tokens=np.ascontiguousarray(batch.tokens, np.int32),
            sequences=np.ascontiguousarray(batch.sequences),
            pages=np.ascontiguousarray(batch.pages, np.int32),
            outputs=np.ascontiguousarray(batch.outputs),
            edits=np.ascontiguousarray(batch.edits),
            filters=np.ascontiguousarray(batch.filters),
            repeats=np.ascontiguousarray(batch.repeats),
            masks=np.ascontiguousarray(batch.masks, np.int32),
            mask_words=batch.masks.shape[1],
            reports=frame.reports,
            report_width=frame.reports.shape[1],
        )
        if len(batch.places):
            step = replace(
                step,
                places=np.ascontiguousarray(batch.places),
                num_pictured=len(batch.pictured),
                pictured=np.ascontiguousarray(batch.pictured, np.int32),
                features=np.ascontiguousarray(batch.features, np.float32),
            )
        program.run(pack(step))


def _reserve(library: Library, size: int) -> Region:
    data = library.reserve(size)
    return Region(data.ctypes.data, data)


def _cached_bytes(width: int, bits: int) -> int:
    """Of a row; see `ops/cache.h`."""
    return -(-width // 16) * 32 if bits == 16 else -(-width // BLOCK) * (2 + BLOCK * bits // 8)
