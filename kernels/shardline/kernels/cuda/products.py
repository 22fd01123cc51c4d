"""Chooses a kernel and a grid for every matrix product. `product.cu` explains the kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from shardline.kernels.cuda.launch import Argument, Gemm, Module, ceil_div, round_up
from shardline.kernels.cuda.matrix import TILE_WEIGHTS, Matrix, tile_bytes
from shardline.kernels.cuda.recorder import ROWS, Recorder
from shardline.kernels.cuda.tensors import SPAN, Arena, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.cuda.wgmma import WIDE_EXTRA_BYTES, WIDE_THREADS

# A gated product is stored this much smaller, which lets halves hold outliers of 4 million.
_GATED_SCALE = 64.0
_MAX_EXPANDED_BYTES = 512 << 20  # of one matrix as halves; a larger one never goes to cuBLAS
_MAX_SEGMENTS = 4
EXPERT_TILE_BYTES = 12
_STAGES = 3
_HALF_HEADERS_BYTES = 32  # at most; a slab with its headers is this much more than half a tile
_WIDE_TILE_BYTES = 3500  # past this, two slabs of weights no longer fit in 128 registers


@dataclass(frozen=True)
class Picks:
    """What `route.cu` leaves. A pair is choice * rows + row."""

    tiles: int
    pairs: int
    weights: int
    rows: int
    used: int
    max_tiles: int
    tile_tokens: int
    experts: range  # that a product covers
    foretold: bool = False  # whether the kernel before the product has waited for these

    @property
    def argument(self) -> tuple[int, ...]:
        return self.tiles, self.pairs, self.weights, self.experts.start, self.experts.stop


class Products:
    def __init__(self, recorder: Recorder, tuning: Tuning) -> None:
        self._recorder, self._tuning = recorder, tuning
        self._multiprocessors = recorder.target.multiprocessors
        self.expanded = Arena()  # one matrix at a time, as halves for cuBLAS

    def expert_tile_tokens(self, rows: int, fair_share: float) -> int:
        """Room for half as many again as an expert's fair share, which few exceed."""
        tokens = min(math.ceil(1.5 * fair_share), rows)
        if self._has_wide_experts(rows, fair_share):
            return self._wide_tokens(tokens)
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
            self._launch(x, matrices, grid, out)
        return [out.columns(at, matrix.rows) for at, matrix in zip(starts, matrices, strict=True)]

    def add_in_place(self, x: Operand, matrix: Matrix, hidden: Floats) -> bool:
        """Returns whether it could, which saves the next norm half its trips to memory."""
        grid = self._grid(x, [matrix], may_split=True)
        if able := x.wide and grid.splits == 1 and x.rows >= self._tuning.wide_least_adding_tokens:
            self._launch(x, [matrix], grid, hidden, adds=True)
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
        self._launch(x, [gate, up], grid, out, gated=True)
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
            results = (out, None) if isinstance(out, Floats) else (None, out)
            recorder.chain(Phase(x, [matrix], *results, Layout.BY_HEAD))
        else:
            self._launch(x, [matrix], self._grid(x, [matrix]), out)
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
        """Room for `experts`. Many are kept as halves in plain order, which only the stream reads."""
        down = stacks[-1]
        if self._has_wide_experts(x.rows, x.rows * picks.used / down.groups) and self._tuning.wide_expert_halves:
            return arena.operand(picks.used * x.rows, down.rows, _GATED_SCALE)
        return arena.floats(x.rows, down.rows, picks.used)

    def experts(
        self, x: Operand, picks: Picks, gate: Matrix, up: Matrix, down: Matrix, out: Floats | Operand
    ) -> None:
        """`out` has a part per choice."""
        if x.wide and not self._has_wide_experts(x.rows, x.rows * picks.used / gate.groups):
            x = self._reordered(x)
        inner = self._inner(x, gate.rows, picks.used)
        self._routed(x, picks, [gate, up], inner)
        self._routed(inner, replace(picks, foretold=True), [down], out)

    def _has_wide_experts(self, rows: int, fair_share: float) -> bool:
        return self._recorder.is_wide(rows) and fair_share >= self._tuning.wide_least_expert_tokens

    def _reordered(self, x: Operand) -> Operand:
        out = self._recorder.arena.operand(x.rows, x.width, x.scale)
        self._recorder.by_fours("reorder", x, out.argument, x.argument, x.width)
        return out

    def _tile_tokens(self, tokens: int) -> int:
        """The tile for a matrix that this many tokens go through."""
        return min(max(1 << (tokens - 1).bit_length(), 8), self._tuning.staged_most_tokens)

    def _wide_tokens(self, tokens: int) -> int:
        """There are two sizes to compile. The smaller has room for more stages."""
        return 64 if tokens <= 64 else self._tuning.wide_most_tokens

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
        self._launch(x, stacks, grid, out, gated=gated, picks=picks)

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
        work = tiles, streams, segments[0].slabs, may_split
        if tokens > DIRECT_TOKENS:
            return staged_grid(tokens, *work, self._tuning, self._multiprocessors)
        return direct_grid(*work, _most_warps(segments), self._multiprocessors)

    def _launch(
        self,
        x: Operand,
        matrices: Sequence[Matrix],
        grid: Grid,
        out: Floats | Operand,
        *,
        gated: bool = False,
        picks: Picks | None = None,
        adds: bool = False,
    ) -> None:
        formats = [matrix.format for matrix in matrices]
        if not gated:
            formats = sorted(set(formats))
        segments: list[Argument] = [(0, 0, 0, 0, 0)] * _MAX_SEGMENTS
        for i, matrix in enumerate(matrices):
            first_column = sum(earlier.padded_rows for earlier in matrices[:i])
            place = formats.index(matrix.format), sum(grid.blocks[:i]), first_column
            segments[i] = matrix.pointer, matrix.row_tiles, *place
        routing = picks.argument if picks else (0, 0, 0, 0, 0)
        inputs = x.argument, x.rows, matrices[0].units, grid.tokens, ceil_div(x.rows, grid.tokens)
        tables = [m.bias.ptr if m.bias else 0 for m in (matrices[0], matrices[-1])]
        biases = *tables, 1 / x.scale
        arguments: tuple[Argument, ...] = (
            (*inputs, out.pointer, out.stride, out.rows * out.stride, routing),
            tuple(segments),
            x.scale / out.scale if isinstance(out, Operand) else x.scale,
        )
        macros: dict[str, int | str] = {"FORMATS": ", ".join(formats), "GATED": gated}
        macros |= {"ROUTED": picks is not None, "HALVES": isinstance(out, Operand), "ADDS": adds}
        macros |= {"ACTIVATION": matrices[0].activation * gated, "BIASED": all(tables)}
        if x.wide:
            self._launch_wide(grid, formats, macros, arguments, biases)
            return
        t, staged = self._tuning, grid.tokens > DIRECT_TOKENS
        module = Module.of(
            "product.cu",
            **macros,
            TOKENS=grid.tokens,
            WARPS=grid.warps if staged else _most_warps(matrices),
            STAGES=_STAGES,
            FORETOLD=bool(picks and picks.foretold),
            AHEAD=t.staged_ahead if staged else t.direct_ahead,
        )
        shape = (grid.tiles, sum(grid.blocks), grid.splits), 32 * grid.warps
        size = self._shared_bytes(grid) if staged else 0
        self._recorder.launch(module, "product", *shape, *arguments, biases, shared_bytes=size, needs_cache=True)

    def _launch_wide(
        self,
        grid: Grid,
        formats: Sequence[str],
        macros: dict[str, int | str],
        arguments: Sequence[Argument],
        biases: Argument,
    ) -> None:
        tokens = self._wide_tokens(grid.tokens)
        slot = round_up(max(map(tile_bytes, formats)) // 2 + _HALF_HEADERS_BYTES, 16)
        stage = 2 * SPAN * tokens + 2 * WIDE_WARPS * slot
        stages = min((self._recorder.target.shared_bytes - WIDE_EXTRA_BYTES) // stage, 8)
        module = Module.of(
            "wide_product.cu",
            **macros,
            TOKENS=tokens,
            SLOT_BYTES=slot,
            STAGES=stages,
        )
        self._recorder.launch(
            *(module, "product", (min(grid.size, self._multiprocessors), 1, 1), WIDE_THREADS),
            *(*arguments, (grid.tiles, sum(grid.blocks), grid.splits), biases),
            shared_bytes=stages * stage + WIDE_EXTRA_BYTES,
        )

    def _shared_bytes(self, grid: Grid) -> int:
        """Blocks that start early go wherever there is room, and would pile up on a few
        multiprocessors. Asking for more memory than they need spreads them evenly."""
        target, needed = self._recorder.target, 2 * SPAN * grid.tokens * _STAGES
        if not target.hopper:
            return needed
        fair_share = max(ceil_div(grid.size, self._multiprocessors), 2)
        return max(needed, target.shared_bytes // (fair_share + 1))


def _most_warps(matrices: Sequence[Matrix]) -> int:
    """That a multiprocessor's registers hold, in a product of 8 tokens."""
    return 8 if any(tile_bytes(matrix.format) > _WIDE_TILE_BYTES for matrix in matrices) else 16
