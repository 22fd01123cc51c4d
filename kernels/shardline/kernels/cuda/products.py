"""Chooses a kernel and a grid for every matrix product. `product.cu` explains the kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from shardline.kernels.cuda.footprint import MAX_EXPANDED_BYTES, tile_bytes
from shardline.kernels.cuda.launch import Argument, Gemm, Module, ceil_div
from shardline.kernels.cuda.matrix import Matrix
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import SPAN, Arena, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning

# A gated product is stored this much smaller, which lets halves hold outliers up to a million.
_GATED_SCALE = 16.0
_MAX_SEGMENTS = 4
_DIRECT_TOKENS = 8
_MOST_SPLITS = 8
_WIDE_TILE_BYTES = 3500  # past this, two slabs of weights no longer fit in 128 registers


@dataclass(frozen=True)
class Routes:
    """What `route.cu` leaves. A pair is choice * rows + row."""

    tiles: int
    pairs: int
    weights: int
    used: int
    max_tiles: int
    tile_tokens: int


@dataclass(frozen=True)
class _Grid:
    tokens: int  # per tile
    tiles: int
    warps: int
    blocks: tuple[int, ...]  # along the rows of each segment
    splits: int


class Products:
    def __init__(self, recorder: Recorder, tuning: Tuning) -> None:
        self._recorder, self._tuning = recorder, tuning
        self._multiprocessors = recorder.target.multiprocessors

    def tile_tokens(self, tokens: int) -> int:
        """The tile for a matrix that this many tokens go through."""
        return min(max(1 << (tokens - 1).bit_length(), 8), self._tuning.staged_most_tokens)

    def linear(
        self, x: Operand, matrices: Sequence[Matrix], arena: Arena, whole: bool = False
    ) -> list[Floats]:
        """Results lie side by side in `arena`, and in one part only if `whole`."""
        *starts, width = accumulate((matrix.padded_rows for matrix in matrices), initial=0)
        if self._wants_cublas(x, matrices):
            out = arena.floats(x.rows, width)
            self._cublas(x, matrices, [out.columns(start, 0) for start in starts])
        else:
            grid = self._grid(x, matrices, may_split=not whole)
            out = arena.floats(x.rows, width, grid.splits)
            self._launch(x, matrices, grid, out)
        return [out.columns(at, matrix.rows) for at, matrix in zip(starts, matrices, strict=True)]

    def gated(self, x: Operand, gate: Matrix, up: Matrix) -> Operand:
        arena = self._recorder.arena
        out = arena.operand(x.rows, gate.rows, _GATED_SCALE)
        grid = self._grid(x, [gate], gated=True)
        idle = (
            grid.tokens > _DIRECT_TOKENS and 2 * grid.tiles * grid.blocks[0] < self._multiprocessors
        )
        if idle or self._wants_cublas(x, [gate, up]):
            gates, ups = self.linear(x, [gate, up], arena)
            arguments = out.argument, gates.argument, ups.argument, gate.rows, 1 / out.scale
            self._recorder.by_fours("gate", gates, *arguments)
        else:
            self._launch(x, [gate, up], grid, out, gated=True)
        return out

    def by_head(self, x: Floats | Operand, matrix: Matrix) -> Floats | Operand:
        """The result has the form of `x`."""
        recorder, width = self._recorder, matrix.groups * matrix.rows
        out = (recorder.arena.floats if isinstance(x, Floats) else recorder.arena.operand)(
            x.rows, width
        )
        x = recorder.operand(x, matrix.groups)
        self._launch(x, [matrix], self._grid(x, [matrix]), out)
        return out

    def experts(
        self, x: Operand, routes: Routes, gate: Matrix, up: Matrix, down: Matrix, arena: Arena
    ) -> Floats:
        """The result has a part per choice."""
        inner = self._recorder.arena.operand(routes.used * x.rows, gate.rows, _GATED_SCALE)
        grid = self._grid(x, [gate], gated=True, routes=routes)
        self._launch(x, [gate, up], grid, inner, gated=True, routes=routes)
        out = arena.floats(x.rows, down.rows, routes.used)
        self._launch(inner, [down], self._grid(inner, [down], routes=routes), out, routes=routes)
        return out

    def _wants_cublas(self, x: Operand, matrices: Sequence[Matrix]) -> bool:
        return x.rows >= self._tuning.cublas_least_tokens and all(
            m.width % SPAN == 0 and 2 * m.padded_rows * m.width <= MAX_EXPANDED_BYTES
            for m in matrices
        )

    def _cublas(self, x: Operand, matrices: Sequence[Matrix], outs: Sequence[Floats]) -> None:
        recorder = self._recorder
        wide = recorder.arena.operand(max(m.padded_rows for m in matrices), matrices[0].width)
        for m, out in zip(matrices, outs, strict=True):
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
        routes: Routes | None = None,
    ) -> _Grid:
        """Fill the device: with warps along the row if there are few tokens, then with splits."""
        tuning, slabs = self._tuning, segments[0].slabs
        tokens = routes.tile_tokens if routes else self.tile_tokens(x.rows)
        tiles = routes.max_tiles if routes else segments[0].groups * ceil_div(x.rows, tokens)
        streams = [matrix.row_tiles // (1 if gated else 2) for matrix in segments]
        if tokens > _DIRECT_TOKENS:
            warps = tuning.staged_warps
            blocks = tuple(ceil_div(count, warps) for count in streams)
            room = self._multiprocessors * tuning.staged_blocks_per_multiprocessor
            splits = min(room // (tiles * sum(blocks)), slabs // 4)
        else:
            blocks = tuple(streams)
            room = self._multiprocessors * tuning.direct_warps_per_multiprocessor
            most = min(max(room // (tiles * sum(blocks)), 1), tuning.direct_most_warps)
            warps = ceil_div(slabs, ceil_div(slabs, most))
            splits = min(self._multiprocessors // (tiles * sum(blocks)), slabs // warps)
        splits = min(max(splits, 1), _MOST_SPLITS) if may_split else 1
        return _Grid(tokens, tiles, warps, blocks, splits)

    def _launch(
        self,
        x: Operand,
        matrices: Sequence[Matrix],
        grid: _Grid,
        out: Floats | Operand,
        *,
        gated: bool = False,
        routes: Routes | None = None,
    ) -> None:
        formats = [matrix.format for matrix in matrices]
        if not gated:
            formats = sorted(set(formats))
        segments: list[Argument] = [(0, 0, 0, 0, 0)] * _MAX_SEGMENTS
        for i, matrix in enumerate(matrices):
            first_column = sum(earlier.padded_rows for earlier in matrices[:i])
            place = formats.index(matrix.format), sum(grid.blocks[:i]), first_column
            segments[i] = matrix.pointer, matrix.row_tiles, *place
        routing = (routes.tiles, routes.pairs, routes.weights) if routes else (0, 0, 0)
        arguments = (
            *(x.argument, x.rows, matrices[0].units, ceil_div(x.rows, grid.tokens)),
            *(out.pointer, out.stride, out.rows * out.stride, routing),
        )
        halves = isinstance(out, Operand)
        macros = self._pipeline(grid.tokens, formats)
        module = Module.of(
            "product.cu",
            FORMATS=", ".join(formats),
            TOKENS=grid.tokens,
            GATED=gated,
            ROUTED=routes is not None,
            HALVES=halves,
            **macros,
        )
        self._recorder.launch(
            module,
            "product",
            (grid.tiles, sum(grid.blocks), grid.splits),
            32 * grid.warps,
            *(
                arguments,
                tuple(segments),
                x.scale / out.scale if isinstance(out, Operand) else x.scale,
            ),
            shared_bytes=2 * SPAN * grid.tokens * macros["STAGES"] * (grid.tokens > _DIRECT_TOKENS),
        )

    def _pipeline(self, tokens: int, formats: Sequence[str]) -> dict[str, int]:
        t = self._tuning
        wide = max(map(tile_bytes, formats)) > _WIDE_TILE_BYTES
        if tokens > _DIRECT_TOKENS:
            return {
                **{"WARPS": t.staged_warps, "BLOCKS": 1, "STAGES": t.staged_stages},
                **{"DEPTH": 1 if wide else 2, "AHEAD": t.staged_ahead, "EARLY": t.staged_early},
            }
        return {
            **{"WARPS": t.direct_most_warps, "BLOCKS": 16 // t.direct_most_warps, "STAGES": 2},
            **{
                "DEPTH": 1 if wide else t.direct_depth,
                "AHEAD": t.direct_ahead,
                "EARLY": t.direct_early,
            },
        }
