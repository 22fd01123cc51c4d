"""How much device memory things take. It needs no CUDA library, so that planning can use it."""

import re
from functools import cache

from shardline.kernels.cuda.compiler import sources
from shardline.kernels.cuda.launch import ceil_div, round_up
from shardline.kernels.formats import native_type
from shardline.kernels.weight import Weight

# The context, cuBLAS, NCCL, graphs and partial sums.
FIXED_BYTES = 800 << 20
MAX_EXPANDED_BYTES = 512 << 20  # of one matrix as halves; a larger one never goes to cuBLAS
TILE_ROWS, TILE_WEIGHTS = 16, 256
_PAGE_BYTES = 2 << 20  # the driver gives large allocations whole pages


@cache
def tile_bytes(type_name: str) -> int:
    """The size of a tile, from the type's line in `formats.cuh`. `slab.cuh` has the layout."""
    pattern = rf"struct {type_name} : Format<(\d+), (\d+), (\d+)>"
    ((words, scale, header),) = re.findall(pattern, sources()["formats.cuh"])
    return TILE_ROWS * (8 * (4 * int(words) + int(scale)) + int(header))


def row_tiles(rows: int) -> int:
    """A warp takes two at once."""
    return round_up(rows, 2 * TILE_ROWS) // TILE_ROWS


def row_tile_bytes(weight: Weight) -> int:
    return ceil_div(weight.width, TILE_WEIGHTS) * tile_bytes(native_type(weight).name)


def matrix_bytes(weight: Weight) -> int:
    size = weight.groups * row_tiles(weight.rows) * row_tile_bytes(weight)
    return round_up(size, _PAGE_BYTES) if 2 * size > _PAGE_BYTES else size
