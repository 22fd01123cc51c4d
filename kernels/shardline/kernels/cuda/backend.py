"""The Backend on a GPU.

Ops only record launches. The model is recorded for each bucket of batch sizes, and a step replays
two recordings: the layers for its bucket, and the head for its number of outputs. `prepare` only
sizes scratch and loads kernels for all of them. Each is made at its first use, or in idle time.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardline.kernels import batch as host
from shardline.kernels.backend import Activation, DeltaRule, Forward, Norm, Rope, Router, Scan
from shardline.kernels.batch import Batch, Limits, Outputs
from shardline.kernels.caches import CacheSizes, Region, ring_pages
from shardline.kernels.cuda.attention import Attention, Pages, PageShape, Queries
from shardline.kernels.cuda.chain import Phase, Routing
from shardline.kernels.cuda.chain_launches import ChainLauncher
from shardline.kernels.cuda.deltanet import DeltaNet
from shardline.kernels.cuda.drafting import Journal, Trail
from shardline.kernels.cuda.launch import Call, Launch
from shardline.kernels.cuda.matrix import Matrix, load_matrix
from shardline.kernels.cuda.moves import MOVES, Mover
from shardline.kernels.cuda.products import Picks, Products
from shardline.kernels.cuda.programs import Key, Programs
from shardline.kernels.cuda.recorder import ROWS, Recorder
from shardline.kernels.cuda.residual import Residual
from shardline.kernels.cuda.router import route
from shardline.kernels.cuda.rows import add_features, gated_norm, group_norm, look_up, soft_cap
from shardline.kernels.cuda.sampler import Sampler
from shardline.kernels.cuda.step import Bucket, Frame, StepTables, padded
from shardline.kernels.cuda.tensors import Arena, Floats, Operand, Vector, address_of
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.weight import Weight

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device


class CudaBackend:
    _may_chain = True

    def __init__(
        self,
        limits: Limits,
        hidden: int,
        device: "Device | None" = None,
        tuning: Tuning | None = None,
    ) -> None:
        if device is None:
            from shardline.kernels.cuda.device import Device

            device = Device()
        self._device, self._tuning = device, tuning or Tuning()
        self.stream = device.stream
        self._last_samples = device.allocate(4 * limits.remembered)
        self._set_up(limits, hidden)

    def _set_up(self, limits: Limits, hidden: int) -> None:
        """All that a sibling has of its own."""
        device, tuning = self._device, self._tuning
        self._limits, self._width = limits, hidden
        self._tables = StepTables(device, 4 * limits.step_tokens * limits.picture_parts * hidden)
        step, chains = self._tables.pointer, None
        if self._may_chain and device.target.warpgroups and tuning.chains:
            chains = ChainLauncher(device, tuning, step)
        self._recorder = Recorder(device.target, step, tuning, chains)
        self._residual = Residual(self._recorder)
        self._products = Products(self._recorder, tuning)
        self._attention = Attention(self._recorder, self._tables, tuning)
        self._deltanet = DeltaNet(self._recorder)
        self._sampler = Sampler(device, self._recorder, limits, self._last_samples)
        most_rows = Bucket.of(Bucket.most_rows(limits), True, limits).rows
        self._hidden = device.allocate(4 * most_rows * hidden)
        self._routers_arrived = device.allocate(4)
        self._mover = Mover(device.copier, limits)
        self._scratch: list[Any] = []
        self._layers: list[Call] | None = None  # once the head is being recorded
        self._buckets: dict[Key, Bucket] = {}  # the one whose recording gives each program
        self._examples: dict[object, Call] = {}  # of each kernel, and of cuBLAS

    def matrix(self, weight: Weight, on_host: bool = False) -> Matrix:
        assert not on_host, "that takes the hybrid back end"
        return load_matrix(self._device, weight)

    def finish(self, matrix: Matrix, activation: Activation, bias: host.Floats | None) -> Matrix:
        assert bias is None or matrix.rows == matrix.padded_rows
        kept = None if bias is None else self.vector(bias)
        return replace(matrix, activation=activation, bias=kept)

    def vector(self, values: host.Floats) -> Vector:
        memory = self._device.allocate(4 * values.size)
        self._device.write(memory.ptr, np.asarray(values, np.float32))
        return Vector(memory, values.size)

    taps = vector

    def pages(
        self,
        heads: int,
        key_width: int,
        value_width: int,
        latent: bool,
        on_host: bool = False,
        window: int = 0,
    ) -> Pages:
        rest = *self._limits.kv_bits, window, self._limits.whole_pictures
        shape = PageShape(heads, key_width, value_width, latent, *rest)
        if window:
            return Pages(self.slots(ring_pages(window) * shape.page_bytes // 4, on_host), shape)
        pool = self._cache(self._limits.pages * shape.page_bytes, on_host)
        self._mover.caches.add_pool(pool, shape.page_bytes)
        return Pages(pool.owner, shape)

    def slots(self, floats: int, on_host: bool = False) -> Any:
        state = self._cache(4 * floats * self._limits.slots, on_host)
        self._mover.caches.add_state(state, 4 * floats)
        return state.owner

    def journal(self, floats: int, shared: bool, on_host: bool = False) -> Journal:
        rows = self._limits.journal_rows(shared)
        size = 4 * floats * rows * self._limits.slots
        return Journal(self._cache(size, on_host).owner, rows, floats) if rows else Journal()

    def trail(self) -> Trail:
        page_ends = self._cache(4 * self._width * self._limits.pages)
        self._mover.caches.add_pool(page_ends, 4 * self._width)
        return Trail(self.slots(host.PAGE_TOKENS * self._width), page_ends.owner)

    @property
    def limits(self) -> Limits:
        return self._limits

    def sibling(self, limits: Limits, hidden: int) -> Self:
        other = copy(self)
        other._set_up(limits, hidden)
        return other

    def cache_sizes(self) -> CacheSizes:
        return self._mover.caches.sizes

    def prepare(self, forward: Forward, progress: Callable[[], None]) -> Forward:
        self._device.release_unused()
        self._allocate_scratch(forward)
        self._tune(progress)
        return self._make_programs(forward, progress)

    def memory_bytes(self) -> int:
        return self._device.allocated_bytes()

    def host_bytes(self) -> int:
        return self._device.host_bytes

    def upload(self, batch: Batch) -> Frame:
        self._mover.begin_step(batch)
        bucket = self._tables.upload(batch, self._limits)
        return self._frame(batch, bucket, padded(len(batch.outputs)))

    def write(self, frame: Frame, hidden: host.Floats) -> None:
        self._device.write(frame.hidden.pointer, np.asarray(hidden, np.float32))

    def read(self, frame: Frame, norm: Norm | None = None) -> Callable[[], host.Floats]:
        rows = replace(frame.hidden, rows=len(frame.batch.tokens))
        size = 4 * rows.rows * rows.width
        if norm:
            memory = self._device.allocate(size, temporary=True)
            rows, hidden = replace(rows, pointer=memory.ptr), rows
            self._residual.norm(hidden, norm, rows)
            self._device.program(self._recorder.take())()
        read = self._device.read(rows.pointer, size)
        return lambda: read().view(np.float32).reshape(rows.rows, rows.width)

    def outputs(self, frame: Frame) -> Callable[[], Outputs]:
        return self._sampler.read(frame.batch, frame.output_rows)

    def release(self) -> None:
        self._recorder.catch_up()
        self._recorder.arena.release()

    def look_up(self, frame: Frame, table: Matrix) -> None:
        self._look_up(frame.hidden, table)

    def add_features(self, frame: Frame, part: int) -> None:
        if frame.bucket.takes_features:
            self._residual.settle(frame.hidden)
            parts = self._limits.picture_parts
            add_features(self._recorder, frame.hidden, self._tables.features.ptr, part, parts)

    def token_rows(self, frame: Frame, table: Matrix) -> Floats:
        out = self._recorder.arena.floats(frame.bucket.rows, table.width)
        self._look_up(out, table)
        return out

    def norm(self, x: Floats, norm: Norm) -> Operand:
        return self._residual.operand(x, norm, is_hidden=x.pointer == self._hidden.ptr)

    def norm_outputs(self, frame: Frame, norm: Norm) -> Operand:
        self._residual.settle(frame.hidden)
        self._layers = self._recorder.take()
        out = self._recorder.new_operand(frame.output_rows, self._width)
        self._residual.norm(frame.hidden, norm, out, of_outputs=True)
        return out

    def linear(
        self,
        x: Floats | Operand,
        matrices: Sequence[Matrix],
        biases: Sequence[Vector] | None = None,
    ) -> list[Floats]:
        x, in_head = self._recorder.operand(x), self._layers is not None
        outs = self._products.linear(x, matrices, self._recorder.arena, whole=in_head)
        if biases is None:
            return outs
        return [replace(out, bias=bias.ptr) for out, bias in zip(outs, biases, strict=True)]

    def add_linear(
        self,
        frame: Frame,
        x: Floats | Operand,
        matrix: Matrix,
        gate: Floats | None = None,
        bias: Vector | None = None,
        scale: float = 1.0,
    ) -> None:
        self._residual.make_room(frame.hidden)
        x = self._recorder.operand(x)
        x = replace(x, scale=x.scale * scale)
        if self._recorder.is_chained(x.rows):
            phase = Phase(x, [matrix], frame.hidden, adds=True, bias=address_of(bias), gate=gate)
            self._recorder.chain(phase)
        elif gate or bias or not self._products.add_in_place(x, matrix, frame.hidden):
            (out,) = self._products.linear(x, [matrix], self._residual.arena)
            self._residual.add(replace(out, bias=address_of(bias)), gate)

    def branch_linear(self, frame: Frame, x: Floats | Operand, matrix: Matrix) -> Floats:
        self._residual.settle(frame.hidden)
        return self._products.linear(self._recorder.operand(x), [matrix], self._residual.arena)[0]

    def add_normed(
        self, frame: Frame, branches: Sequence[tuple[Floats, Norm]], norm: Norm | None, keep: float
    ) -> None:
        self._residual.add_normed(frame.hidden, branches, norm, keep)

    def gated_input(
        self, frame: Frame, gate: Matrix, x: Floats, norm: Norm, rows: Floats, scale: float
    ) -> Operand:
        self._residual.settle(frame.hidden)
        return self._products.gated_input(frame.hidden, gate, x, norm, rows, scale)

    def gated_linear(self, x: Operand, gate: Matrix, up: Matrix) -> Operand:
        return self._products.gated(x, gate, up)

    def head_linear(self, x: Floats | Operand, matrix: Matrix) -> Floats | Operand:
        return self._products.by_head(x, matrix)

    def rope_store(
        self,
        frame: Frame,
        q: Floats,
        k: Floats | None,
        v: Floats | None,
        norms: Sequence[Norm] | None,
        rope: Rope,
        pages: Pages,
    ) -> Queries:
        if k and norms and norms[0].gain.size > pages.shape.key_width:
            q, k, norms = (
                self._residual.normed_floats(q, norms[0]),
                self._residual.normed_floats(k, norms[1]),
                None,
            )
        gains = [norm.gain.ptr for norm in norms or ()]
        epsilon = norms[0].epsilon if norms else 0.0
        return self._attention.store(pages, (q, None, k, v), gains, epsilon, rope)

    def latent_store(
        self,
        frame: Frame,
        q_latent: Floats,
        q_rope: Floats,
        latent: Floats,
        k_rope: Floats,
        norm: Norm,
        rope: Rope,
        pages: Pages,
    ) -> Queries:
        heads = q_latent, q_rope, latent, k_rope
        return self._attention.store(pages, heads, (0, norm.gain.ptr), norm.epsilon, rope)

    def attend(
        self,
        frame: Frame,
        q: Queries,
        pages: Pages,
        scale: float,
        gate: Floats | None = None,
        sinks: Vector | None = None,
    ) -> Operand:
        return self._attention.attend(frame.bucket, q, pages, scale, gate, address_of(sinks))

    def slide(self, frame: Frame, pages: Pages) -> None:
        self._attention.slide(frame.bucket, pages)

    def conv(
        self,
        frame: Frame,
        x: Floats,
        taps: Vector,
        slots: Any,
        bias: Vector | None = None,
        gates: tuple[Floats, Floats] | None = None,
        journal: Journal | None = None,
    ) -> Floats:
        optional = address_of(bias), gates, journal or Journal()
        return self._deltanet.conv(frame.bucket, x, taps.ptr, slots.ptr, *optional)

    def scan(
        self,
        frame: Frame,
        xbc: Floats,
        steps: Floats,
        gate: Floats,
        scan: Scan,
        slots: Any,
        journal: Journal | None = None,
    ) -> Floats:
        state = slots.ptr, journal or Journal()
        return self._deltanet.scan(frame.bucket, xbc, steps, gate, scan, *state)

    def group_norm(self, x: Floats, norm: Norm, groups: int) -> Operand:
        return group_norm(self._recorder, x, norm, groups)

    def delta_rule(
        self,
        frame: Frame,
        qkv: Floats,
        beta: Floats,
        alpha: Floats,
        rule: DeltaRule,
        slots: Any,
        journal: Journal | None = None,
    ) -> Floats:
        state = slots.ptr, journal or Journal()
        return self._deltanet.delta_rule(frame.bucket, qkv, beta, alpha, rule, *state)

    def join_states(
        self,
        frame: Frame,
        table: Matrix,
        norms: tuple[Norm, Norm],
        trail: Trail,
        final: Norm | None,
    ) -> Operand:
        self._residual.settle(frame.hidden)
        embedded = self.token_rows(frame, table)
        return trail.join(self._recorder, embedded, frame.hidden, norms, final)

    def keep_states(self, frame: Frame, norm: Norm, trail: Trail) -> None:
        self._residual.settle(frame.hidden)
        trail.keep(self._recorder, frame.hidden, norm)

    def gated_norm(self, x: Floats, norm: Norm, gate: Floats) -> Operand:
        return gated_norm(self._recorder, x, norm, gate)

    def route(self, frame: Frame, logits: Floats, router: Router) -> Picks | Routing:
        return route(self._recorder, self._products, logits, router, self._routers_arrived.ptr)

    def add_experts(
        self, frame: Frame, x: Operand, picks: Picks | Routing, *stacks: Matrix
    ) -> None:
        self._residual.make_room(frame.hidden)
        if isinstance(picks, Routing):
            self._products.chained_experts(x, picks, stacks, frame.hidden, adds=True)
            return
        out = self._products.expert_results(x, picks, stacks, self._residual.arena)
        self._products.experts(x, picks, *stacks, out)
        self._residual.add(out, rows=x.rows)

    def branch_experts(
        self, frame: Frame, x: Operand, picks: Picks | Routing, *stacks: Matrix
    ) -> Floats:
        self._residual.settle(frame.hidden)
        if isinstance(picks, Routing):
            out = self._residual.arena.floats(x.rows, stacks[-1].rows)
            self._products.chained_experts(x, picks, stacks, out, adds=False)
            return out
        out = self._residual.arena.floats(x.rows, stacks[-1].rows, picks.used)
        self._products.experts(x, picks, *stacks, out)
        return out

    def soft_cap(self, logits: Floats, cap: float) -> None:
        soft_cap(self._recorder, logits, cap)

    def sample(self, frame: Frame, logits: Floats) -> None:
        self._sampler.record(logits)

    def _look_up(self, out: Floats, table: Matrix) -> None:
        look_up(self._recorder, out, table, self._sampler.last_samples.ptr)

    def _make_programs(self, forward: Forward, progress: Callable[[], None]) -> Programs:
        self._load_kernels(progress)
        # Recordings hold only addresses, so `forward` is what keeps their memory allocated.
        return Programs(self._buckets, partial(self._make_program, forward))

    def _make_program(self, forward: Forward, key: Key) -> Callable[[], None]:
        return self._program(self._record(forward, self._buckets[key])[key])

    def _load_kernels(self, progress: Callable[[], None]) -> None:
        progress()
        calls = list(self._examples.values())
        modules = (call.module for call in calls if isinstance(call, Launch))
        self._device.load([ROWS, MOVES, *modules], progress)
        # Never run. The driver loads a function when it is looked up, and may wait for the card.
        self._device.program(calls)

    def _cache(self, size: int, on_host: bool = False) -> Region:
        """Kernels reach pinned host memory as they do their own, at the speed of the bus."""
        memory = self._device.allocate_host(size) if on_host else self._device.allocate(size)
        return Region(memory.ptr, memory)

    def _arenas(self) -> list[Arena]:
        own = self._products.expanded, self._attention.chunks, self._residual.unfinished
        return [self._recorder.arena, self._residual.arena, *own]

    def _tune(self, progress: Callable[[], None]) -> None:
        """The place to measure whatever the final recordings depend on."""

    def _program(self, calls: Sequence[Call]) -> Callable[[], None]:
        return self._device.program(calls, graph=True)

    def _allocate_scratch(self, forward: Forward) -> None:
        """A first recording, on false addresses, tells how much each arena needs."""
        self._mover.caches.pad(self._cache)
        self._record_all(forward)
        for arena in (arena for arena in self._arenas() if arena.peak):
            self._scratch.append(self._device.allocate(arena.peak))
            arena.commit(self._scratch[-1].ptr)

    def _frame(self, batch: Batch, bucket: Bucket, output_rows: int) -> Frame:
        hidden = Floats(self._hidden.ptr, bucket.rows, self._width, self._width)
        return Frame(batch, hidden, bucket, output_rows)

    def _record_all(self, forward: Forward) -> dict[Key, list[Call]]:
        """The layers' calls by bucket, and the head's by its rows."""
        recordings: dict[Key, list[Call]] = {}
        self._examples.clear()
        for bucket in Bucket.all_of(self._limits):
            for key, calls in self._record(forward, bucket).items():
                recordings[key], self._buckets[key] = calls, bucket
                for call in calls:
                    kind = (call.module, call.kernel) if isinstance(call, Launch) else type(call)
                    self._examples[kind] = call
        return recordings

    def _record(self, forward: Forward, bucket: Bucket) -> dict[Key, list[Call]]:
        batch = Batch(outputs=np.zeros(1, host.OUTPUT))
        frame = self._frame(batch, bucket, min(bucket.rows, padded(self._limits.outputs)))
        self._residual.begin()
        forward(frame)
        self._residual.settle(frame.hidden)
        self.release()
        last, layers, self._layers = self._recorder.take(), self._layers, None
        if layers is None:
            return {bucket: last, frame.output_rows: []}
        return {bucket: layers, frame.output_rows: last}
