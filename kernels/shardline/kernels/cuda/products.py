"""Chooses a kernel and a grid for every matrix product. `product.cu` explains the kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from shardline.kernels.backend import Norm
from shardline.kernels.cuda.chain import Layout, Phase, Routing
from shardline.kernels.cuda.grids import (
    DIRECT_TOKENS,
    WIDE_WARPS,
    Grid,
    direct_grid,
    staged_grid,
    wide_grid,
)
from shardline.kernels.cuda.launch import Gemm, ceil_div, round_up
from shardline.kernels.cuda.matrix import TILE_WEIGHTS, Matrix
from shardline.kernels.cuda.picks import Picks
from shardline.kernels.cuda.product_launches import Product, ProductLauncher, most_warps
from shardline.kernels.cuda.recorder import ROWS, Recorder
from shardline.kernels.cuda.tensors import SPAN, Arena, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning

# A gated product is stored this much smaller, which lets halves hold outliers of 4 million.
_GATED_SCALE = 64.0
_MAX_EXPANDED_BYTES = 512 << 20  # of one matrix as halves; a larger one never goes to cuBLAS


class Products:
    def __init__(self, recorder: Recorder, tuning: Tuning) -> None:
        self._recorder, self._tuning = recorder, tuning
        self._multiprocessors = recorder.target.multiprocessors
        self.expanded = Arena()  # one matrix at a time, as halves for cuBLAS
        self.launch = ProductLauncher(recorder, tuning)

    def expert_tile_tokens(self, rows: int, fair_share: float) -> int:
        """Room for half as many again as an expert's fair share, which few exceed."""
        tokens = min(math.ceil(1.5 * fair_share), rows)
        if self.has_wide_experts(rows, fair_share):
            return self.launch.wide_tokens(tokens)
        return self._tile_tokens(tokens)

    def linear(
        self, x: Operand, matrices: Sequence[Matrix], arena: Arena, whole: bool = False
    ) -> list[Floats]:
        """Results lie side by side in `arena`, and in one part only if `whole`."""
        *starts, width = accumulate((matrix.padded_rows for matrix in matrices), initial=0)
        if self._recorder.is_chained(x.rows):
            out = arena.floats(x.rows, width)
            self._recorder.chain(Phase(x, matrices, out))
        elif self._wants_cublas(x, matrices):
            out = arena.floats(x.rows, width)
            self._cublas(x, matrices, [out.columns(start, 0) for start in starts])
        else:
            grid = self._grid(x, matrices, may_split=not whole)
            out = arena.floats(x.rows, width, grid.splits)
            self.launch(Product(x, matrices, grid, out))
        return [out.columns(at, matrix.rows) for at, matrix in zip(starts, matrices, strict=True)]

    def add_in_place(self, x: Operand, matrix: Matrix, hidden: Floats) -> bool:
        """Returns whether it could, which saves the next norm half its trips to memory."""
        grid = self._grid(x, [matrix], may_split=True)
        if able := x.wide and grid.splits == 1:
            self.launch(Product(x, [matrix], grid, hidden, adds=True))
        return able

    def gated(self, x: Operand, gate: Matrix, up: Matrix) -> Operand:
        if self._recorder.is_chained(x.rows):
            out = self._inner(x, gate.rows)
            self._recorder.chain(Phase(x, [gate, up], halves=out, gated=True))
            return out
        grid = self._grid(x, [gate, up], gated=True)
        idle = grid.tokens > DIRECT_TOKENS and 2 * grid.size < self._multiprocessors
        if idle or self._wants_cublas(x, [gate, up]):
            return self._gate(x, gate, *self.linear(x, [gate, up], self._recorder.arena))
        out = self._inner(x, gate.rows)
        self.launch(Product(x, [gate, up], grid, out, gated=True))
        return out

    def gated_input(
        self, x: Floats, gate: Matrix, up: Floats, norm: Norm, rows: Floats, scale: float
    ) -> Operand:
        """`x` has had no norm, so it too is stored smaller."""
        recorder = self._recorder
        halves = recorder.operand(x, scale=_GATED_SCALE)
        (gates,), out = self.linear(halves, [gate], recorder.arena), self._inner(halves, gate.rows)
        recorder.launch(
            *(ROWS, "gated_input", (x.rows, 1, 1), 32, out.argument, gates.argument, up.argument),
            *(norm.gain.ptr, float(norm.epsilon), rows.argument, float(scale), up.width),
            *(1 / out.scale, gate.activation),
        )
        return out

    def by_head(self, x: Floats | Operand, matrix: Matrix) -> Floats | Operand:
        """The result has the form of `x`."""
        recorder, width = self._recorder, matrix.groups * matrix.rows
        out = (recorder.arena.floats if isinstance(x, Floats) else recorder.new_operand)(
            x.rows, width
        )
        x = recorder.operand(x, matrix.groups)
        if recorder.is_chained(x.rows):
            floats, halves = (out, None) if isinstance(out, Floats) else (None, out)
            recorder.chain(Phase(x, [matrix], floats, halves, Layout.BY_HEAD))
        else:
            self.launch(Product(x, [matrix], self._grid(x, [matrix]), out))
        return out

    def chained_experts(
        self, x: Operand, routing: Routing, stacks: Sequence[Matrix], out: Floats, adds: bool
    ) -> None:
        """`stacks` are gate, up and down. Each chosen expert has inner values for every row."""
        chosen = min(x.rows * routing.router.used, stacks[0].groups)
        inner = self._inner(x, chosen * round_up(stacks[0].rows, TILE_WEIGHTS))
        first = Phase(x, stacks[:2], None, inner, Layout.EACH_EXPERT, gated=True)
        self._recorder.chain(
            replace(first, routing=routing, head=stacks[0].rows),
            Phase(inner, stacks[2:], out, None, Layout.ALL_EXPERTS, adds=adds),
        )

    def expert_results(
        self, x: Operand, picks: Picks, stacks: Sequence[Matrix], arena: Arena
    ) -> Floats | Operand:
        """Room for `experts`. Many are halves in plain order, which only the stream reads."""
        down = stacks[-1]
        if self.has_wide_experts(x.rows, x.rows * picks.used / down.groups):
            return arena.operand(picks.used * x.rows, down.rows, _GATED_SCALE)
        return arena.floats(x.rows, down.rows, picks.used)

    def experts(
        self,
        x: Operand,
        picks: Picks,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        out: Floats | Operand,
    ) -> None:
        """`out` has a part per choice."""
        inner = self._inner(x, gate.rows, picks.used)
        self._routed(x, picks, [gate, up], inner)
        self._routed(inner, replace(picks, foretold=True), [down], out)

    def has_wide_experts(self, rows: int, fair_share: float) -> bool:
        return self._recorder.is_wide(rows) and fair_share >= self._tuning.wide_least_expert_tokens

    def _tile_tokens(self, tokens: int) -> int:
        """The tile for a matrix that this many tokens go through."""
        return min(max(1 << (tokens - 1).bit_length(), 8), self._tuning.staged_most_tokens)

    def _inner(self, x: Operand, width: int, used: int = 1) -> Operand:
        return self._recorder.arena.operand(used * x.rows, width, _GATED_SCALE, x.wide)

    def _gate(self, x: Operand, gate: Matrix, gates: Floats, ups: Floats) -> Operand:
        out = self._inner(x, gates.width, gates.rows // x.rows)
        arguments = out.argument, gates.argument, ups.argument, gates.width, 1 / out.scale
        self._recorder.by_fours("gate", gates, *arguments, gate.activation)
        return out

    def _routed(
        self, x: Operand, picks: Picks, stacks: Sequence[Matrix], out: Floats | Operand
    ) -> None:
        """Two stacks are a gate and an up matrix."""
        gated = len(stacks) == 2
        grid = self._grid(x, stacks, gated=gated, picks=picks)
        self.launch(Product(x, stacks, grid, out, gated=gated, picks=picks))

    def _wants_cublas(self, x: Operand, matrices: Sequence[Matrix]) -> bool:
        many = x.rows >= self._tuning.cublas_least_tokens and not x.wide
        return many and all(
            m.width % SPAN == 0 and 2 * m.padded_rows * m.width <= _MAX_EXPANDED_BYTES
            for m in matrices
        )

    def _cublas(self, x: Operand, matrices: Sequence[Matrix], outs: Sequence[Floats]) -> None:
        recorder = self._recorder
        for m, out in zip(matrices, outs, strict=True):
            wide = self.expanded.operand(m.padded_rows, m.width)
            self.expanded.release()
            grid = ceil_div(m.slabs, 4), m.row_tiles, 1
            recorder.launch(m.module, "expand", grid, 128, wide.argument, m.pointer, m.units)
            shape = x.rows, m.padded_rows, m.width
            recorder.calls.append(
                Gemm(out.pointer, out.stride, x.pointer, wide.pointer, *shape, x.scale)
            )

    def _grid(
        self,
        x: Operand,
        segments: Sequence[Matrix],
        *,
        gated: bool = False,
        may_split: bool = False,
        picks: Picks | None = None,
    ) -> Grid:
        streams = (segments[0].row_tiles,) if gated else tuple(m.row_tiles // 2 for m in segments)
        if x.wide:
            blocks = tuple(ceil_div(count, WIDE_WARPS) for count in streams)
            if picks:
                return Grid(picks.tile_tokens, picks.max_tiles, WIDE_WARPS, blocks, 1)
            shape = x.rows, segments[0].groups, blocks, segments[0].slabs, may_split
            return wide_grid(*shape, self._tuning.wide_most_tokens, self._multiprocessors)
        tokens = picks.tile_tokens if picks else self._tile_tokens(x.rows)
        tiles = picks.max_tiles if picks else segments[0].groups * ceil_div(x.rows, tokens)
        work = streams, segments[0].slabs, may_split
        if tokens > DIRECT_TOKENS:
            return staged_grid(tokens, tiles, *work, self._tuning, self._multiprocessors)
        tiles, trips = (picks.usual_tiles, 2) if picks else (tiles, 1)
        return direct_grid(tiles, *work, trips, most_warps(segments), self._multiprocessors)
