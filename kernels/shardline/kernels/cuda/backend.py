"""The Backend on a GPU. Its ops only record launches, which `runner.py` replays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardline.kernels import batch as host
from shardline.kernels.backend import Activation, DeltaRule, Norm, Rope, Router, Scan
from shardline.kernels.caches import ring_pages
from shardline.kernels.cuda.attention import Pages, PageShape, Queries
from shardline.kernels.cuda.chain import Phase, Routing
from shardline.kernels.cuda.drafting import Journal, Trail
from shardline.kernels.cuda.matrix import Matrix, load_matrix
from shardline.kernels.cuda.router import route
from shardline.kernels.cuda.rows import add_features, gated_norm, group_norm, look_up, soft_cap
from shardline.kernels.cuda.runner import Runner
from shardline.kernels.cuda.step import Frame
from shardline.kernels.cuda.tensors import Floats, Operand, Vector, address_of
from shardline.kernels.weight import Weight


class CudaBackend(Runner):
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

    def spare_other_rows(self, frame: Frame) -> None:
        self._products.launch.only_kept_rows = frame.bucket.prefill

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

    def route(self, frame: Frame, logits: Floats, router: Router) -> Routing:
        return Routing(logits, router)

    def add_experts(
        self, frame: Frame, x: Operand, picks: Routing, gate: Matrix, up: Matrix, down: Matrix
    ) -> None:
        self._residual.make_room(frame.hidden)
        stacks = gate, up, down
        if self._recorder.is_chained(x.rows):
            self._products.chained_experts(x, picks, stacks, frame.hidden, adds=True)
            return
        x, made = route(self._recorder, self._products, x, picks)
        out = self._products.expert_results(x, made, stacks, self._residual.arena)
        self._products.experts(x, made, *stacks, out)
        self._residual.add(out, rows=x.rows)

    def branch_experts(
        self, frame: Frame, x: Operand, picks: Routing, gate: Matrix, up: Matrix, down: Matrix
    ) -> Floats:
        self._residual.settle(frame.hidden)
        if self._recorder.is_chained(x.rows):
            out = self._residual.arena.floats(x.rows, down.rows)
            self._products.chained_experts(x, picks, (gate, up, down), out, adds=False)
            return out
        x, made = route(self._recorder, self._products, x, picks)
        out = self._residual.arena.floats(x.rows, down.rows, made.used)
        self._products.experts(x, made, gate, up, down, out)
        return out

    def soft_cap(self, logits: Floats, cap: float) -> None:
        soft_cap(self._recorder, logits, cap)

    def sample(self, frame: Frame, logits: Floats) -> None:
        self._sampler.record(logits)

    def _look_up(self, out: Floats, table: Matrix) -> None:
        look_up(self._recorder, out, table, self._sampler.last_samples.ptr)
