"""How a product is spread over the device.

A stream is the two row tiles that one warp multiplies; see `product.cu`.
"""

from dataclasses import dataclass
from functools import cache

from shardline.kernels.cuda.launch import ceil_div
from shardline.kernels.cuda.tuning import Tuning

DIRECT_TOKENS = 8
WIDE_WARPS = 8
_MOST_SPLITS = 8
# Measured on an H100, in microseconds per slab of a stream: a warp's round trip, a
# multiprocessor's best rate, and its share of the memory bandwidth. Only their ratios matter.
_WARP_TIME, _MULTIPROCESSOR_TIME, _MEMORY_TIME = 1.1, 0.085, 0.105
_SPLIT_TIME = 0.15  # that each further partial sum costs its reader
# For `wide_product.cu`, in the time that one token takes through a slab: decoding the slab, which
# runs beside half of the products; and storing one token's sums.
_DECODE_TOKENS, _STORE_SLABS = 80, 2


@dataclass(frozen=True)
class Grid:
    tokens: int  # per tile
    tiles: int
    warps: int  # per block
    blocks: tuple[int, ...]  # along the rows of each segment
    splits: int

    @property
    def size(self) -> int:
        return self.tiles * sum(self.blocks) * self.splits


@cache
def direct_grid(
    tiles: int,
    streams: tuple[int, ...],
    slabs: int,
    may_split: bool,
    first_trips: int,
    most_warps: int,
    processors: int,
) -> Grid:
    """The warps per stream and the splits that a rough model of the device finds fastest.

    A multiprocessor holds `most_warps`. Too few warps leave it waiting for memory, and a few
    blocks more than fit at once cost a whole further wave. A block of a later wave makes
    `first_trips` to memory before it loads weights.
    """

    def time(grid: Grid) -> float:
        own_slabs = ceil_div(slabs, grid.splits)
        block_time = (ceil_div(own_slabs, grid.warps) + 1) * _WARP_TIME
        memory_time = grid.size * own_slabs / processors * _MEMORY_TIME
        waves = grid.size / (most_warps // grid.warps * processors)
        if waves <= 1:
            busiest = ceil_div(grid.size, processors) * own_slabs * _MULTIPROCESSOR_TIME
            total = max(memory_time, busiest, block_time) + block_time / 16
        else:
            wave_time = block_time + first_trips * _WARP_TIME
            total = max(memory_time, waves * wave_time) + block_time / 2
        return total + grid.splits * _SPLIT_TIME

    choices = (
        Grid(DIRECT_TOKENS, tiles, warps, streams, splits)
        for splits in range(1, min(4 if may_split else 1, slabs) + 1)
        for warps in range(1, most_warps + 1)
    )
    return min(choices, key=time)


def staged_grid(
    tokens: int,
    tiles: int,
    streams: tuple[int, ...],
    slabs: int,
    may_split: bool,
    tuning: Tuning,
    processors: int,
) -> Grid:
    """As many splits as still fit on the device at once."""
    blocks = tuple(ceil_div(count, tuning.staged_warps) for count in streams)
    room = processors * tuning.staged_blocks_per_multiprocessor
    splits = min(room // (tiles * sum(blocks)), slabs // 2, _MOST_SPLITS) if may_split else 1
    return Grid(tokens, tiles, tuning.staged_warps, blocks, max(splits, 1))


@cache
def wide_grid(
    rows: int,
    groups: int,
    blocks: tuple[int, ...],
    slabs: int,
    may_split: bool,
    most: int,
    processors: int,
) -> Grid:
    """The tile and the splits that leave the busiest multiprocessor the least to do."""

    def time(grid: Grid) -> float:
        own_slabs = ceil_div(slabs, grid.splits)
        each = own_slabs * (_DECODE_TOKENS + grid.tokens / 2) + _STORE_SLABS * grid.tokens
        # The reader's trip through each further part.
        reading = (
            (grid.splits - 1) * _STORE_SLABS * grid.tokens * grid.size / grid.splits / processors
        )
        return ceil_div(grid.size, processors) * each + reading

    choices = (
        Grid(tokens, groups * ceil_div(rows, tokens), WIDE_WARPS, blocks, splits)
        for splits in range(1, min(_MOST_SPLITS if may_split else 1, slabs) + 1)
        for tokens in range(32, most + 1, 32)
    )
    return min((grid for grid in choices if grid.splits == 1 or grid.size <= processors), key=time)
