"""Activations in device memory. An `argument` mirrors the type's struct in `common.cuh`."""

from dataclasses import dataclass, replace
from typing import Any

from shardline.kernels.cuda.launch import round_up

SPAN = 128
NO_FLOATS, NO_OPERAND = (0, 0, 0, 0, 0), (0, 0, 0)
_ALIGNMENT = 256
_SWIZZLED_ROWS = 8


@dataclass(frozen=True, eq=False)
class Origin:
    """Tells one piece of scratch from all others, which may have had its address."""

    size: int


@dataclass(frozen=True)
class Floats:
    """Float32 rows, as `parts` partial sums and a bias that the reader adds up."""

    pointer: int
    rows: int
    width: int
    stride: int
    parts: int = 1
    bias: int = 0
    origin: Origin | None = None

    @property
    def argument(self) -> tuple[int, ...]:
        return self.pointer, self.stride, self.parts, self.rows * self.stride, self.bias

    def columns(self, start: int, width: int) -> "Floats":
        return replace(self, pointer=self.pointer + 4 * start, width=width)


@dataclass(frozen=True)
class Operand:
    """Half-precision rows in the order that products read. True values are `scale` times these."""

    pointer: int
    rows: int
    width: int
    scale: float = 1.0
    wide: bool = False
    origin: Origin | None = None
    unfinished: bool = False  # a norm that a chain has begun, and only a chain can read

    @property
    def stride(self) -> int:
        """From row to row, or in a wide one from span to span."""
        return (
            SPAN * round_up(self.rows, _SWIZZLED_ROWS) if self.wide else round_up(self.width, SPAN)
        )

    @property
    def argument(self) -> tuple[int, ...]:
        return self.pointer, self.stride, self.wide


@dataclass(frozen=True)
class Vector:
    memory: Any
    size: int

    @property
    def ptr(self) -> int:
        return int(self.memory.ptr)


def address_of(vector: Vector | None) -> int:
    return vector.ptr if vector else 0


class Arena:
    """Scratch at fixed addresses, handed out in order and taken back all at once.

    Until `commit`, it hands out false addresses and only learns how large it must be.
    """

    def __init__(self) -> None:
        self._start = _ALIGNMENT
        self._used = self.peak = 0

    def commit(self, pointer: int) -> None:
        self._start = pointer

    def take(self, size: int) -> int:
        offset, self._used = self._used, self._used + round_up(size, _ALIGNMENT)
        self.peak = max(self.peak, self._used)
        return self._start + offset

    def floats(self, rows: int, width: int, parts: int = 1) -> Floats:
        origin = Origin(4 * parts * rows * width)
        return Floats(self.take(origin.size), rows, width, width, parts, 0, origin)

    def operand(self, rows: int, width: int, scale: float = 1.0, wide: bool = False) -> Operand:
        origin = Origin(2 * round_up(rows, _SWIZZLED_ROWS if wide else 1) * round_up(width, SPAN))
        return Operand(self.take(origin.size), rows, width, scale, wide, origin)

    def release(self) -> None:
        self._used = 0
