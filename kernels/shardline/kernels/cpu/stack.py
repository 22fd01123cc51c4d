"""A stack on the CPU. Its ops are recorded once, and read their sizes from each job."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardline.kernels.batch import Floats
from shardline.kernels.cpu.dry import CountingLibrary
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.matrix import load_matrix, tiled_bytes
from shardline.kernels.cpu.program import Program, pack
from shardline.kernels.cpu.structs import Bytes, Matrix, Tensor
from shardline.kernels.formats import native
from shardline.kernels.stacks import Curve, Job, Run, StackLimits
from shardline.kernels.weight import Weight

_JOB_FIELDS = 11  # of a StackJob in csrc/stack/stack.h
# Multiplications that a thread does between two pauses: about 20 ms with AVX2.
THREAD_WORK = 1 << 30


class StackMatrix(NamedTuple):
    """As csrc/stack/weights.c has it."""

    data: Bytes
    rows: int
    width: int


class Linear(NamedTuple):
    matrices: list[StackMatrix]
    bias: Floats


class LayerNorm(NamedTuple):
    gain: Floats
    bias: Floats | None
    epsilon: float


class CpuStack:
    def __init__(self, limits: StackLimits, threads: int, library: Library | None = None) -> None:
        self._limits, self._threads, self._library = limits, threads, library or Library()
        self._team = self._library.open_team(self, threads)
        self._bytes, self._outputs = 0, 0
        self._job = self._reserve(8 * _JOB_FIELDS)
        self._hidden, self._normed, self._mixed = (
            Tensor(self._reserve(4 * limits.rows * limits.width), None, limits.width)
            for _ in range(3)
        )
        self._inner = self._reserve(4 * limits.rows * limits.inner)
        self._results = self._reserve(4 * limits.outputs * limits.result_width)
        each = self._library.constant("stack_scratch_bytes")
        self._scratch = self._reserve(threads * each), each
        self._program = Program(self._library)
        # Each call's multiplications: for a row, for an output, and for a query and a key.
        self._work: list[tuple[int, int, int]] = []

    def load_linear(self, weights: Sequence[Weight], bias: Floats) -> Linear:
        return Linear([self._load_matrix(weight) for weight in weights], self._keep(bias))

    def load_table(self, weight: Weight) -> Matrix:
        weight = native(weight)
        data = self._reserve(tiled_bytes(self._library, weight), dense=True)
        return load_matrix(self._library, self._team, weight, data)

    def load_norm(self, gain: Floats, bias: Floats | None, epsilon: float) -> LayerNorm:
        return LayerNorm(self._keep(gain), None if bias is None else self._keep(bias), epsilon)

    def load_turns(self, turns: Floats) -> Floats:
        return self._keep(turns)

    def prepare(self, forward: Callable[[], None]) -> Run:
        forward()
        self._work_table = np.array(self._work)
        return self._run

    def memory_bytes(self) -> int:
        return self._bytes

    def read(self) -> Callable[[], Floats]:
        results = self._results.view(np.float32).reshape(self._limits.outputs, -1)
        own = results[: self._outputs].copy()
        return lambda: own

    def look_up(self, tables: Sequence[Matrix]) -> None:
        self._call("look_up", self._hidden, len(tables), *tables)

    def patches(self) -> Tensor:
        return self._call("patches", Tensor(self._inner, None, self._limits.patch_bytes))

    def add_linear(self, x: Tensor, linear: Linear) -> None:
        self._product(self._hidden, x, linear, adds=True)

    def norm(self, norm: LayerNorm, keep: bool) -> Tensor:
        return self._call("norm", self._hidden if keep else self._normed, self._hidden, norm)

    def attend(self, x: Tensor, qkv: Linear, heads: int, turns: Floats | None) -> Tensor:
        joined = self.linear(x, qkv, Curve.NONE)
        if turns is not None:
            self._call("turn", joined, heads, turns)
        work = 0, 0, 2 * x.width
        return self._call("attend", self._mixed, joined, heads, self._scratch, work=work)

    def linear(self, x: Tensor, linear: Linear, curve: Curve) -> Tensor:
        out = Tensor(self._inner, None, len(linear.bias), x.per_output)
        self._product(out, x, linear, curve=curve)
        return out

    def join(self, x: Tensor, count: int) -> Tensor:
        return Tensor(x.values, None, count * x.width, per_output=True)

    def norm_joined(self, norm: LayerNorm, count: int) -> Tensor:
        return self._call(
            "norm", self.join(self._mixed, count), self.join(self._hidden, count), norm
        )

    def means(self, norm: LayerNorm | None) -> Tensor:
        out = self._call("means", replace(self._mixed, per_output=True), self._hidden)
        return self._call("norm", out, out, norm) if norm else out

    def emit_means(self) -> None:
        self._call("means", self._result_rows(), self._hidden)

    def emit(self, x: Tensor, linear: Linear, column: int) -> None:
        self._product(self._result_rows(), x, linear, column)

    def _load_matrix(self, weight: Weight) -> StackMatrix:
        """By way of the usual tiles, which have a decoder for every type."""
        library, weight = self._library, native(weight)
        pair, depth = 2 * library.constant("tile_rows"), library.constant("stack_depth")
        row_bytes = 2 * weight.width + 4 * -(-weight.width // depth)
        data = self._reserve(-(-weight.rows // pair) * pair * row_bytes, dense=True)
        tiles = load_matrix(
            library, self._team, weight, library.reserve(tiled_bytes(library, weight))
        )
        matrix, program = StackMatrix(data, weight.rows, weight.width), Program(library)
        program.add("stack_pack", matrix, tiles)
        program.run(pack(self._team))
        return matrix

    def _result_rows(self) -> Tensor:
        return Tensor(self._results, None, self._limits.result_width, per_output=True)

    def _product(
        self,
        out: Tensor,
        x: Tensor,
        linear: Linear,
        column: int = 0,
        curve: Curve = Curve.NONE,
        adds: bool = False,
    ) -> None:
        first = 0
        for matrix in linear.matrices:
            size, own = matrix.rows * matrix.width, (matrix, linear.bias[first:], curve, adds)
            work = (0, size, 0) if x.per_output else (size, 0, 0)
            self._call("product", out, x, column + first, own, self._scratch, work=work)
            first += matrix.rows

    def _call(
        self, op: str, out: Tensor, *arguments: object, work: tuple[int, int, int] = (0, 0, 0)
    ) -> Tensor:
        self._program.add(f"stack_{op}", self._job, out, *arguments)
        self._work.append(work)
        return out

    def _run(self, job: Job) -> Iterator[None]:
        """Short calls go to C together, and a long one in slices."""
        self._outputs, tiles = len(job.spans), job.tiles()
        arrays = job.ids, job.shares, job.spans, tiles, job.places, job.patches
        kinds = np.int32, np.float32, np.int32, np.int32, np.int32, np.uint8
        held = tuple(
            None if array is None else np.ascontiguousarray(array, kind)
            for array, kind in zip(arrays, kinds, strict=True)
        )
        fields = pack((job.rows, self._outputs, len(tiles), held))
        sizes = job.rows, self._outputs, np.square(job.lengths, dtype=np.int64).sum()
        shares = (self._work_table @ sizes / (THREAD_WORK * self._threads)).tolist()
        for number, (calls, piece, pieces) in enumerate(_slices(shares)):
            if number:
                yield
            self._job[:] = np.frombuffer(fields + pack((piece, pieces)), np.uint8)
            self._library.run(pack(self._team), self._program.calls[calls].tobytes())

    def _reserve(self, size: int, dense: bool = False) -> Bytes:
        self._bytes += size
        return self._library.reserve(size, dense)

    def _keep(self, values: Floats) -> Floats:
        self._bytes += 4 * values.size
        return self._library.keep(np.asarray(values, np.float32))


class DryCpuStack(CpuStack):
    def __init__(self, limits: StackLimits, threads: int) -> None:
        super().__init__(limits, threads, CountingLibrary())


def _slices(shares: list[float]) -> Iterator[tuple[slice, int, int]]:
    """Calls to run between two pauses, given each one's share of that time, and which slice of how
    many they are to do."""
    first, total = 0, 0.0
    for call, share in enumerate(shares):
        if (pieces := round(share)) > 1:
            if first < call:
                yield slice(first, call), 0, 1
            yield from ((slice(call, call + 1), piece, pieces) for piece in range(pieces))
            first, total = call + 1, 0.0
        elif (total := total + share) >= 1:
            yield slice(first, call + 1), 0, 1
            first, total = call + 1, 0.0
    if first < len(shares):
        yield slice(first, len(shares)), 0, 1
