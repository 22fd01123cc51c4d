"""The arguments and macros of `product.cu` and `wide_product.cu`."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.kernels.cuda.grids import DIRECT_TOKENS, WIDE_WARPS, Grid
from shardline.kernels.cuda.launch import Argument, Module, ceil_div, round_up
from shardline.kernels.cuda.matrix import Matrix, tile_bytes
from shardline.kernels.cuda.picks import Picks
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import SPAN, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.cuda.wgmma import WIDE_EXTRA_BYTES, WIDE_THREADS

_MAX_SEGMENTS = 4
_STAGES = 3
_HALF_HEADERS_BYTES = 32  # at most; a slab with its headers is this much more than half a tile
_WIDE_TILE_BYTES = 3500  # past this, two slabs of weights no longer fit in 128 registers
_LIKELY_SHARE = 2  # rows for each expert, from which 86% of them are due


@dataclass(frozen=True)
class Product:
    x: Operand
    matrices: Sequence[Matrix]
    grid: Grid
    out: Floats | Operand
    gated: bool = False
    picks: Picks | None = None
    adds: bool = False

    @property
    def formats(self) -> list[str]:
        formats = [matrix.format for matrix in self.matrices]
        return formats if self.gated else sorted(set(formats))

    @property
    def reads_once(self) -> bool:
        """Whether blocks seldom have the same weights."""
        return self.picks is not None or self.grid.tiles == 1

    @property
    def macros(self) -> dict[str, int | str]:
        return {
            "FORMATS": ", ".join(self.formats),
            "GATED": self.gated,
            "ROUTED": self.picks is not None,
            "HALVES": isinstance(self.out, Operand),
            "ADDS": self.adds,
            "ACTIVATION": self.matrices[0].activation * self.gated,
            "BIASED": all(self._bias_tables),
        }

    @property
    def arguments(self) -> tuple[Argument, ...]:
        """Those that both kernels begin with."""
        x, matrices, grid, out = self.x, self.matrices, self.grid, self.out
        segments: list[Argument] = [(0, 0, 0, 0, 0)] * _MAX_SEGMENTS
        for i, matrix in enumerate(matrices):
            first_column = sum(earlier.padded_rows for earlier in matrices[:i])
            place = self.formats.index(matrix.format), sum(grid.blocks[:i]), first_column
            segments[i] = matrix.pointer, matrix.row_tiles, *place
        routing = self.picks.argument if self.picks else (0,) * 6
        inputs = x.argument, x.rows, matrices[0].units, grid.tokens, ceil_div(x.rows, grid.tokens)
        return (
            (*inputs, out.pointer, out.stride, out.rows * out.stride, routing),
            tuple(segments),
            x.scale / out.scale if isinstance(out, Operand) else x.scale,
            (*self._bias_tables, 1 / x.scale),
        )

    @property
    def _bias_tables(self) -> list[int]:
        return [m.bias.ptr if m.bias else 0 for m in (self.matrices[0], self.matrices[-1])]


class ProductLauncher:
    def __init__(self, recorder: Recorder, tuning: Tuning) -> None:
        self._recorder, self._tuning, self._target = recorder, tuning, recorder.target
        self.only_kept_rows = False  # need be computed; see `Step.kept`

    def __call__(self, product: Product) -> None:
        (self._launch_wide if product.x.wide else self._launch)(product)

    def wide_tokens(self, tokens: int) -> int:
        """There are two sizes to compile. The smaller has room for more stages."""
        return 64 if tokens <= 64 else self._tuning.wide_most_tokens

    def _launch(self, p: Product) -> None:
        t, grid, staged = self._tuning, p.grid, p.grid.tokens > DIRECT_TOKENS
        module = Module.of(
            "product.cu",
            **p.macros,
            TOKENS=grid.tokens,
            WARPS=grid.warps if staged else most_warps(p.matrices),
            STAGES=_STAGES,
            FORETOLD=bool(p.picks and p.picks.foretold),
            AHEAD=t.staged_ahead if staged else t.direct_ahead,
            READ_ONCE=self._target.hopper and p.reads_once,
        )
        self._recorder.launch(
            *(module, "product", (grid.tiles, sum(grid.blocks), grid.splits), 32 * grid.warps),
            *(*p.arguments, self._likely(p)),
            shared_bytes=self._shared_bytes(grid) if staged else 0,
            needs_cache=True,
        )

    def _likely(self, p: Product) -> Argument:
        """What experts' first product asks L2 for while it waits for the router."""
        t, experts, row_tiles = self._tuning, p.matrices[0].groups, p.matrices[0].row_tiles
        crowded = p.picks and p.picks.rows * p.picks.used >= _LIKELY_SHARE * experts
        whole = p.picks and len(p.picks.experts) == experts
        if not (self._target.hopper and p.gated and crowded and whole):
            return 0, 0, 0, 0
        size = min(m.group_bytes for m in p.matrices) // row_tiles // t.likely_pieces
        count = min((t.likely_megabytes << 20) // (2 * experts * size), row_tiles)
        return experts, count, size, min(self._target.multiprocessors, p.grid.size)

    def _shared_bytes(self, grid: Grid) -> int:
        """Blocks that start early go wherever there is room, and would pile up on a few
        multiprocessors. Asking for more memory than they need spreads them evenly."""
        target, needed = self._target, 2 * SPAN * grid.tokens * _STAGES
        if not target.hopper:
            return needed
        fair_share = max(ceil_div(grid.size, target.multiprocessors), 2)
        return max(needed, target.shared_bytes // (fair_share + 1))

    def _launch_wide(self, p: Product) -> None:
        t, grid, tokens = self._tuning, p.grid, self.wide_tokens(p.grid.tokens)
        slab = max(map(tile_bytes, p.formats)) // 2 + _HALF_HEADERS_BYTES
        slot = round_up(slab - 64, 128) + 64  # so that lanes in adjacent slots meet in no bank
        stage = 2 * SPAN * tokens + 2 * WIDE_WARPS * slot
        stages = min((self._target.shared_bytes - WIDE_EXTRA_BYTES) // stage, 8)
        sizes = {"TOKENS": tokens, "AHEAD": t.wide_ahead, "SLOT_BYTES": slot, "STAGES": stages}
        module = Module.of("wide_product.cu", **p.macros, **sizes)
        # Kept rows fill only the first tiles, whose items must not fall to a few blocks.
        band, step = (1, self._recorder.step) if self.only_kept_rows else (t.wide_band_tiles, 0)
        shape = grid.tiles, sum(grid.blocks), grid.splits, band, p.reads_once, step
        blocks = min(grid.size, self._target.multiprocessors), 1, 1
        size, arguments = stages * stage + WIDE_EXTRA_BYTES, (*p.arguments, shape)
        self._recorder.launch(
            module, "product", blocks, WIDE_THREADS, *arguments, shared_bytes=size
        )


def most_warps(matrices: Sequence[Matrix]) -> int:
    """That a multiprocessor's registers hold, in a product of 8 tokens."""
    return 8 if any(tile_bytes(matrix.format) > _WIDE_TILE_BYTES for matrix in matrices) else 16
