"""A stack on a GPU: cuBLAS multiplies halves, and our kernels do all between.

Ops are recorded once, each as a function from a job's sizes to its call.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardline.kernels.batch import Floats
from shardline.kernels.cuda.dry import counting_device, driver_bytes
from shardline.kernels.cuda.launch import Argument, Call, Gemm, Launch, Module, round_up
from shardline.kernels.cuda.matrix import PIECE_BYTES
from shardline.kernels.cuda.stack_values import (
    Halves,
    LayerNorm,
    Linear,
    halves_of,
    largest_of,
    norm_bounds,
)
from shardline.kernels.cuda.target import LEAST_CAPABILITY, PORTABLE_SHARED_BYTES, Target
from shardline.kernels.stacks import MOST_TABLES, MULTIPLE, Curve, Job, Run, StackLimits
from shardline.kernels.weight import Weight

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

ROWS = Module.of("stack_rows.cu")
_NO_PRODUCT = 0, 0, 0
_KEYS = 64  # as `stack_attention.cu` has it
# Rows times calls, for each multiprocessor, between two pauses: 12 blocks of 4,096 rows on an H100.
PART_WORK = 3400
_KEPT_PARTS = 256


class Sizes(NamedTuple):
    rows: int
    outputs: int
    tiles: int

    def of(self, per_output: bool) -> int:
        return self.outputs if per_output else self.rows


class CudaStack:
    def __init__(self, limits: StackLimits, device: "Device | None" = None) -> None:
        if device is None:
            from shardline.kernels.cuda.device import Device

            device = Device()
        self._limits, self._device = limits, device
        self._held: list[Any] = []
        self._bytes, self._outputs = 0, 0
        rows, inner = limits.rows, round_up(limits.inner, MULTIPLE)
        self._hidden = self._allocate(4 * rows * limits.width)
        self._normed, self._mixed = (self._allocate(2 * rows * limits.width) for _ in range(2))
        self._product, self._inner = (self._allocate(size * rows * inner) for size in (4, 2))
        self._results = self._allocate(4 * limits.outputs * limits.result_width)
        self._ids, self._shares, self._spans, self._tiles, self._places = (
            self._allocate(4 * rows * words) for words in (MOST_TABLES, MOST_TABLES, 2, 3, 2)
        )
        self._patches = self._allocate(rows * limits.patch_bytes) if limits.patch_bytes else 0
        self._calls: list[Callable[[Sizes], Call]] = []
        self._added = _NO_PRODUCT  # for the next norm to add to the residual stream
        self._kept: LayerNorm | None = None  # the last norm, if the stream is its result

    def load_linear(self, weights: Sequence[Weight], bias: Floats) -> Linear:
        row_bytes = 2 * weights[0].width
        matrix, first, largest = self._allocate(round_up(len(bias), MULTIPLE) * row_bytes), 0, 0.0
        for weight in weights:
            largest = max(largest, self._write_halves(matrix + first * row_bytes, weight))
            first += weight.rows
        return Linear(matrix, self._vector(bias), len(bias), largest, float(np.abs(bias).max()))

    def load_table(self, weight: Weight) -> int:
        table = self._allocate(2 * weight.rows * weight.width)
        self._write_halves(table, weight)
        return table

    def load_norm(self, gain: Floats, bias: Floats | None, epsilon: float) -> LayerNorm:
        pointers = self._vector(gain), 0 if bias is None else self._vector(bias)
        return LayerNorm(*pointers, float(epsilon), *norm_bounds(gain, bias))

    def load_turns(self, turns: Floats) -> int:
        return self._vector(turns)

    def prepare(self, forward: Callable[[], None]) -> Run:
        forward()
        device, makers = self._device, self._calls
        device.release_unused()
        device.program([make(Sizes(1, 1, 1)) for make in makers])  # never run: it loads kernels

        @lru_cache(_KEPT_PARTS)
        def part(sizes: Sizes, first: int, count: int) -> Callable[[], None]:
            return device.program([make(sizes) for make in makers[first : first + count]])

        def run(job: Job) -> Iterator[None]:
            sizes = self._upload(job)
            count = max(PART_WORK * device.target.multiprocessors // sizes.rows, 4)
            part(sizes, 0, count)()
            for first in range(count, len(makers), count):
                queue = part(sizes, first, count)  # made while the part before it runs
                device.read(self._results, 0)()
                yield
                queue()

        return run

    def memory_bytes(self) -> int:
        return self._bytes

    def read(self) -> Callable[[], Floats]:
        width = self._limits.result_width
        read = self._device.read(self._results, 4 * self._outputs * width)
        return lambda: read().view(np.float32).reshape(-1, width)

    def look_up(self, tables: Sequence[int]) -> None:
        padded = *tables, *[0] * (MOST_TABLES - len(tables))
        inputs = padded, len(tables), self._ids, self._shares
        self._by_rows("look_up", False, self._hidden, self._limits.width, *inputs)

    def patches(self) -> Halves:
        out = Halves(self._inner, self._limits.patch_bytes, 1, self._limits.patch_bytes)
        self._by_rows("patches", False, out.pointer, out.width, self._patches)
        return out

    def add_linear(self, x: Halves, linear: Linear) -> None:
        self._added = self._multiply(x, linear)

    def norm(self, norm: LayerNorm, keep: bool) -> Halves:
        self._kept = norm if keep else None
        out = Halves(self._normed, self._limits.width, norm.most, norm.total)
        return self._norm(out, self._hidden, norm, keep)

    def attend(self, x: Halves, qkv: Linear, heads: int, turns: int | None) -> Halves:
        size = x.width // heads
        if turns is None:
            joined = self.linear(x, qkv, Curve.NONE)
        else:
            joined, product = self._inner_of(x, qkv), self._multiply(x, qkv)
            self._by_rows("turn", False, *joined.argument, product, size, self._places, turns)
        out = Halves(self._mixed, x.width, joined.most, joined.most * x.width)
        bands = 2 if size <= 72 else 1  # as far as the registers go
        module = Module.of("stack_attention.cu", SIZE=size, BANDS=bands)
        scale = joined.scale**2 * size**-0.5 / math.log(2)
        arguments = out.pointer, out.width, joined.pointer, self._tiles, scale
        rest = 256 // bands, arguments, 8 * _KEYS * (round_up(size, 16) + 8)
        self._calls.append(lambda sizes: Launch(module, "attend", (sizes.tiles, heads, 1), *rest))
        return out

    def linear(self, x: Halves, linear: Linear, curve: Curve) -> Halves:
        out, product = self._inner_of(x, linear), self._multiply(x, linear)
        if curve is Curve.TANH:
            out = replace(out, most=1, total=out.width)
        self._by_rows("bend", out.per_output, *out.argument, product, curve)
        return out

    def join(self, x: Halves, count: int) -> Halves:
        return Halves(x.pointer, count * x.width, x.most, count * x.total, per_output=True)

    def norm_joined(self, norm: LayerNorm, count: int) -> Halves:
        out = Halves(self._mixed, count * self._limits.width, norm.most, norm.total, True)
        return self._norm(out, self._hidden, norm)

    def means(self, norm: LayerNorm | None) -> Halves:
        bounds, width = norm or self._kept, self._limits.width
        assert bounds, "nothing else bounds the residual stream"
        out = Halves(self._mixed, width, bounds.most, bounds.total, per_output=True)
        self._by_rows("means", True, self._product, width, width, self._hidden, self._spans)
        if norm:
            return self._norm(out, self._product, norm)
        self._by_rows("bend", True, *out.argument, (self._product, 0, width), Curve.NONE)
        return out

    def emit_means(self) -> None:
        out = self._results, self._limits.width, self._limits.result_width
        self._by_rows("means", True, *out, self._hidden, self._spans)

    def emit(self, x: Halves, linear: Linear, column: int) -> None:
        out = self._results + 4 * column, linear.rows, self._limits.result_width
        self._by_rows("emit", True, *out, self._multiply(x, linear))

    def _inner_of(self, x: Halves, linear: Linear) -> Halves:
        most = linear.most(x)
        return Halves(self._inner, linear.rows, most, most * linear.rows, x.per_output)

    def _multiply(self, x: Halves, linear: Linear) -> tuple[int, int, int]:
        """Returns a Product of `stack_rows.cu`."""
        rows = round_up(linear.rows, MULTIPLE)
        places = self._product, rows, x.pointer, linear.matrix
        self._calls.append(lambda n: Gemm(*places, n.of(x.per_output), rows, x.width, x.scale))
        return self._product, linear.bias, rows

    def _norm(self, out: Halves, x: int, norm: LayerNorm, keep: bool = False) -> Halves:
        added, self._added = self._added, _NO_PRODUCT
        own = norm.gain, norm.bias, norm.epsilon, keep
        self._by_rows("layer_norm", out.per_output, *out.argument, x, added, *own)
        return out

    def _by_rows(
        self, kernel: str, per_output: bool, out: int, width: int, *rest: Argument
    ) -> None:
        shape = 128 if width < 2048 else 256, (out, width, *rest)
        self._calls.append(lambda n: Launch(ROWS, kernel, (n.of(per_output), 1, 1), *shape))

    def _upload(self, job: Job) -> Sizes:
        self._outputs, tiles = len(job.spans), job.tiles()
        for pointer, values, kind in (
            (self._patches, job.patches, np.uint8),
            (self._places, job.places, np.int32),
            (self._ids, job.ids, np.int32),
            (self._shares, job.shares, np.float32),
            (self._spans, job.spans, np.int32),
            (self._tiles, tiles, np.int32),
        ):
            if values is not None:
                self._device.write(pointer, np.asarray(values, kind))
        return Sizes(job.rows, self._outputs, len(tiles))

    def _write_halves(self, pointer: int, weight: Weight) -> float:
        """Returns the largest magnitude."""
        row_bytes, largest = 2 * weight.width, []
        for first in range(0, weight.rows, at_once := max(PIECE_BYTES // row_bytes, 1)):
            halves = halves_of(weight.take(first, first + at_once))
            self._device.write(pointer + first * row_bytes, halves)
            largest.append(largest_of(halves))
        if not np.isfinite(largest).all():
            raise ValueError(f"tensor {weight.name} has values that are not finite in F16")
        return max(largest)

    def _vector(self, values: Floats) -> int:
        pointer = self._allocate(4 * values.size)
        self._device.write(pointer, np.asarray(values, np.float32))
        return pointer

    def _allocate(self, size: int) -> int:
        self._held.append(self._device.allocate(size))
        self._bytes += driver_bytes(size)
        return int(self._held[-1].ptr)


class DryCudaStack(CudaStack):
    """Its memory is the same on every card."""

    def __init__(self, limits: StackLimits) -> None:
        target = Target(LEAST_CAPABILITY, 1, PORTABLE_SHARED_BYTES, False)
        super().__init__(limits, counting_device(target))

    def prepare(self, forward: Callable[[], None]) -> Run:
        return lambda job: iter(())

    def _write_halves(self, pointer: int, weight: Weight) -> float:
        return 0.0
