"""What a recorded step is made of: kernel launches, cuBLAS products and copies, as plain values."""

import ctypes
import struct
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

# An int is a pointer or an integer of any width, and a tuple is a struct of 8-byte fields.
Argument: TypeAlias = "int | float | tuple[Argument, ...]"

_DOUBLE_WORD = struct.Struct("<q")
_FLOAT = struct.Struct("<f4x")


@dataclass(frozen=True)
class Module:
    """A file of `src/`, and the macros that specialize it."""

    file: str
    macros: tuple[tuple[str, str], ...]

    @classmethod
    @cache
    def of(cls, file: str, **macros: int | str) -> "Module":
        values = ((k, v if isinstance(v, str) else str(int(v))) for k, v in macros.items())
        return cls(file, tuple(sorted(values)))


@dataclass(frozen=True)
class Launch:
    module: Module
    kernel: str
    grid: tuple[int, int, int]
    threads: int
    arguments: tuple[Argument, ...]
    shared_bytes: int = 0
    needs_cache: bool = False  # in L1, which has what shared memory leaves


@dataclass(frozen=True)
class Gemm:
    """out[tokens, rows] = scale * x[tokens, width] @ weights[rows, width].T, halves to floats."""

    out: int
    out_stride: int
    x: int
    weights: int
    tokens: int
    rows: int
    width: int
    scale: float


@dataclass(frozen=True)
class Prefetch:
    """Once the calls before it are done, start to copy from the host, beside those after it."""

    slot: int
    target: int
    source: int
    size: int


@dataclass(frozen=True)
class Arrive:
    """Later calls wait for the slot's last Prefetch."""

    slot: int


Call: TypeAlias = Launch | Gemm | Prefetch | Arrive


class Parameters:
    """Arguments as the driver takes them: `address` is that of an array of pointers to each."""

    def __init__(self, arguments: tuple[Argument, ...]) -> None:
        packed = [_pack(argument) for argument in arguments]
        self._values = ctypes.create_string_buffer(b"".join(packed))
        self._pointers = (ctypes.c_void_p * len(packed))()
        at = ctypes.addressof(self._values)
        for i, value in enumerate(packed):
            self._pointers[i] = at
            at += len(value)
        self.address = ctypes.addressof(self._pointers)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def _pack(argument: Argument) -> bytes:
    """The driver reads as many of a value's leading bytes as the kernel's parameter has."""
    if isinstance(argument, tuple):
        return b"".join(map(_pack, argument))
    return (_FLOAT if isinstance(argument, float) else _DOUBLE_WORD).pack(argument)
