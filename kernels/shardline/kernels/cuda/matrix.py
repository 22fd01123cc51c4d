"""Weights in device memory, and their way there."""

import re
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import gguf

from shardline.kernels.cuda.compiler import sources
from shardline.kernels.cuda.launch import Launch, Module, ceil_div, round_up
from shardline.kernels.weight import Weight

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

UNIT = 32  # weights; see `slab.cuh`
TILE_ROWS, TILE_WEIGHTS = 16, 256
_CHUNK_BYTES = 32 << 20
_MAX_CHUNK_ROWS = 1 << 19  # keeps the grid within its limit


@dataclass(frozen=True)
class Matrix:
    memory: Any
    format: str
    groups: int
    rows: int
    width: int

    @property
    def pointer(self) -> int:
        return int(self.memory.ptr)

    @property
    def row_tiles(self) -> int:
        return _row_tiles(self.rows)

    @property
    def padded_rows(self) -> int:
        return TILE_ROWS * self.row_tiles

    @property
    def units(self) -> int:
        return self.width // UNIT

    @property
    def slabs(self) -> int:
        return ceil_div(self.units, 4)

    @property
    def module(self) -> Module:
        return Module.of("matrix.cu", FORMAT=self.format)


@cache
def tile_bytes(type_name: str) -> int:
    """The size of a tile, from the type's line in `formats.cuh`. `slab.cuh` has the layout."""
    pattern = rf"struct {type_name} : Format<(\d+), (\d+), (\d+)>"
    ((words, scale, header),) = re.findall(pattern, sources()["formats.cuh"])
    return TILE_ROWS * (8 * (4 * int(words) + int(scale)) + int(header))


def load_matrix(device: "Device", weight: Weight) -> Matrix:
    """Copy a weight to the device a piece at a time, and repack it there."""
    row_tile_bytes = ceil_div(weight.width, TILE_WEIGHTS) * tile_bytes(weight.type.name)
    group_bytes = _row_tiles(weight.rows) * row_tile_bytes
    memory = device.allocate(weight.groups * group_bytes)
    matrix = Matrix(memory, weight.type.name, weight.groups, weight.rows, weight.width)

    data = weight.data.reshape(weight.groups, weight.rows, -1)
    block_units = max(gguf.GGML_QUANT_SIZES[weight.type][0] // UNIT, 1)
    block_bytes = data.shape[-1] * block_units // matrix.units
    # A piece is some whole groups, or some rows of one.
    rows_at_once = min(max(_CHUNK_BYTES // data.shape[-1] // 32, 1) * 32, _MAX_CHUNK_ROWS)
    groups_at_once = max(rows_at_once // weight.rows, 1)
    staging = device.allocate(max(_CHUNK_BYTES, 32 * data.shape[-1]), temporary=True)
    for group in range(0, weight.groups, groups_at_once):
        for row in range(0, weight.rows, rows_at_once):
            piece = data[group : group + groups_at_once, row : row + rows_at_once]
            groups, rows, _ = piece.shape
            tiles = matrix.pointer + group * group_bytes + row // TILE_ROWS * row_tile_bytes
            grid = ceil_div(matrix.slabs, 4), _row_tiles(rows), groups
            arguments = tiles, staging.ptr, rows, matrix.units, block_units, block_bytes
            device.write(staging.ptr, piece)
            device.program([Launch(matrix.module, "repack", grid, 128, arguments)])()
    return matrix


def _row_tiles(rows: int) -> int:
    """A warp takes two at once."""
    return round_up(rows, 2 * TILE_ROWS) // TILE_ROWS
