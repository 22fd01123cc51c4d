"""Records products that the CPU computes in the middle of a GPU's step; see `errands.cu`.

One errand is out at a time. The launches that wait for it are postponed, so that the card can do
other work first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.program import Program, pack
from shardline.kernels.cpu.structs import BLOCK, BLOCK_BYTES
from shardline.kernels.cuda.launch import Argument, Call, Launch, Module, ceil_div
from shardline.kernels.cuda.picks import EXPERT_TILE_BYTES, Picks
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import NO_FLOATS, NO_OPERAND, Arena, Floats, Operand
from shardline.kernels.hybrid.matrix import HostMatrix

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device

_MODULE = Module.of("errands.cu")
_WAIT = "await_errand"
_THREADS = 512


class _Parcel(NamedTuple):
    """The CPU's Tensor, in pinned memory."""

    values: int
    blocks: int
    width: int
    per_output: bool = False


@dataclass(frozen=True)
class _Errand:
    program: Program
    places: int  # at most
    picks: Picks | None = None
    tiles: int = 0  # where the CPU finds those of `picks`
    of_outputs: bool = False


class Errands:
    def __init__(self, recorder: Recorder, device: "Device", library: Library, team: int) -> None:
        self._recorder, self._library = recorder, library
        self.parcels = Arena()
        self._mailbox, self._arrived = device.allocate_host(16), device.allocate(4)
        self.expect = library.open_server(self, team, self._mailbox.ptr)
        self.jobs: list[object] = []  # what the recorded launches point to

    def look_up(self, hidden: Floats, table: HostMatrix, last_samples: int) -> None:
        errand = self._begin(hidden.rows)
        tokens, result = self.parcels.take(4 * hidden.rows), self._result(errand, hidden.width)
        errand.program.add("look_up", result, table.tiles)
        arguments = self._letter(errand, tokens), tokens, self._recorder.step, last_samples
        self._hand_over("hand_over_tokens", hidden.rows, *arguments)
        self._collect(errand, result, hidden)

    def linear(
        self, x: Operand, products: Sequence[tuple[HostMatrix, Floats]], of_outputs: bool
    ) -> None:
        errand = self._begin(x.rows, of_outputs=of_outputs)
        parcel = self._input(errand, x.width, *(matrix for matrix, _ in products))
        projections = [(self._result(errand, m.rows), m.tiles, None) for m, _ in products]
        errand.program.add("linear", parcel, len(projections), *projections)
        self._send(errand, x, parcel)
        for (result, *_), (_, out) in zip(projections, products, strict=True):
            self._collect(errand, result, out)

    def by_head(self, x: Floats | Operand, matrix: HostMatrix, out: Floats) -> None:
        errand = self._begin(x.rows)
        parcel, result = self._input(errand, x.width, matrix), self._result(errand, out.width)
        errand.program.add("head_linear", result, parcel, matrix.tiles)
        self._send(errand, x, parcel)
        self._collect(errand, result, out)

    def routed(
        self, x: Operand, picks: Picks, products: Sequence[tuple[HostMatrix, Floats]]
    ) -> None:
        """`x` has a row per token or per pair, and each result one per pair."""
        errand = self._begin(picks.used * picks.rows, picks)
        parcel = self._input(errand, x.width, *(matrix for matrix, _ in products))
        results = [self._result(errand, matrix.rows) for matrix, _ in products]
        for result, (matrix, _) in zip(results, products, strict=True):
            _add_routed(errand, result, parcel, matrix)
        self._send(errand, x, parcel)
        for result, (_, out) in zip(results, products, strict=True):
            self._collect(errand, result, out)

    def experts(self, x: Operand, picks: Picks, stacks: Sequence[HostMatrix], out: Floats) -> None:
        """Gate, up and down in one trip."""
        errand, (gate, up, down) = self._begin(picks.used * picks.rows, picks), stacks
        parcel, result = self._input(errand, x.width, gate, up), self._result(errand, down.rows)
        blocks = self._input(errand, up.rows, down).blocks
        inner = self._result(errand, up.rows)._replace(blocks=blocks)
        _add_routed(errand, inner, parcel, up, gate)
        if blocks:
            errand.program.add("quantize", inner)
        _add_routed(errand, result, inner, down)
        self._send(errand, x, parcel)
        self._collect(errand, result, out)

    def _begin(self, places: int, picks: Picks | None = None, of_outputs: bool = False) -> _Errand:
        self._recorder.catch_up()
        self.parcels.release()
        tiles = self.parcels.take(EXPERT_TILE_BYTES * picks.max_tiles) if picks else 0
        return _Errand(Program(self._library), places, picks, tiles, of_outputs)

    def _input(self, errand: _Errand, width: int, *matrices: HostMatrix) -> _Parcel:
        """In the forms that these matrices multiply."""
        quantized, take = [matrix.tiles.quantized for matrix in matrices], self.parcels.take
        values = 0 if all(quantized) else take(4 * errand.places * width)
        blocks = take(errand.places * width // BLOCK * BLOCK_BYTES) if any(quantized) else 0
        return _Parcel(values, blocks, width)

    def _result(self, errand: _Errand, width: int) -> _Parcel:
        return _Parcel(self.parcels.take(4 * errand.places * width), 0, width)

    def _send(self, errand: _Errand, x: Floats | Operand, parcel: _Parcel) -> None:
        source: Argument = NO_OPERAND, x.argument, x.rows
        scale = 1.0
        if isinstance(x, Operand):
            source, scale = (x.argument, NO_FLOATS, x.rows), x.scale
        tiles = (0, 0, 0)
        if picks := errand.picks:
            tiles = errand.tiles, picks.tiles, EXPERT_TILE_BYTES // 4 * picks.max_tiles
        arguments = self._letter(errand), parcel[:3], source, scale, self._places(errand), tiles
        self._hand_over("hand_over", errand.places * parcel.width // BLOCK, *arguments)

    def _letter(self, errand: _Errand, tokens: int = 0) -> Argument:
        calls = errand.program.calls
        job = np.frombuffer(pack((calls, len(calls), tokens)), np.uint8)
        self.jobs += [errand.program, calls, job]
        return self._mailbox.ptr, job.ctypes.data, self._arrived.ptr

    def _hand_over(self, kernel: str, threads: int, *arguments: Argument) -> None:
        recorder = self._recorder
        recorder.launch(_MODULE, kernel, (ceil_div(threads, _THREADS), 1, 1), _THREADS, *arguments)
        recorder.postponed.append(Launch(_MODULE, _WAIT, (1, 1, 1), 32, (self._mailbox.ptr,)))

    def _collect(self, errand: _Errand, result: _Parcel, out: Floats) -> None:
        weights = errand.picks.weights if errand.picks else 0
        places = self._places(errand)
        arguments = out.pointer, out.stride, result.values, result.width, places, weights
        grid = errand.places, ceil_div(result.width, _THREADS), 1
        self._recorder.postponed.append(Launch(_MODULE, "collect", grid, _THREADS, arguments))

    def _places(self, errand: _Errand) -> Argument:
        routing = (errand.picks.used, errand.picks.pairs) if errand.picks else (1, 0)
        return self._recorder.step, errand.of_outputs, *routing


def count_errands(calls: Sequence[Call]) -> int:
    return sum(isinstance(call, Launch) and call.kernel == _WAIT for call in calls)


def _add_routed(
    errand: _Errand, out: _Parcel, x: _Parcel, matrix: HostMatrix, gate: HostMatrix | None = None
) -> None:
    assert errand.picks
    matrices = matrix.tiles, (gate or matrix).tiles, gate is not None
    errand.program.add("routed", out, x, matrices, errand.tiles, errand.picks.max_tiles)
