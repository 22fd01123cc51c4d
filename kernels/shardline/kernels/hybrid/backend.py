"""The Backend on a GPU that is smaller than its share of the model.

A matrix that is loaded `on_host` has one copy, in pinned memory and in the CPU's tiles. A step of
few rows sends its rows to the CPU (`errands.py`), and one of many streams the matrix to the card
(`streaming.py`). All other work, attention included, is the GPU's.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

from shardline.kernels.backend import Activation, Forward
from shardline.kernels.batch import Floats as HostFloats
from shardline.kernels.batch import Limits
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.matrix import unmap
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.launch import Call
from shardline.kernels.cuda.matrix import Matrix
from shardline.kernels.cuda.programs import Key, Programs
from shardline.kernels.cuda.tensors import Arena, Floats
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.hybrid.errands import Errands, count_errands
from shardline.kernels.hybrid.matrix import HostMatrix, load_host_matrix
from shardline.kernels.hybrid.products import HybridProducts
from shardline.kernels.hybrid.speeds import Speeds, measure_speeds
from shardline.kernels.hybrid.streaming import Streamer, hoist_prefetches
from shardline.kernels.weight import Weight

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device


class HybridBackend(CudaBackend):
    _products: HybridProducts
    _may_chain = False  # errands need finished norms, and picks in memory

    def __init__(
        self,
        limits: Limits,
        hidden: int,
        threads: int,
        streams: bool = True,
        device: "Device | None" = None,
        tuning: Tuning | None = None,
        library: Library | None = None,
    ) -> None:
        super().__init__(limits, hidden, device, tuning)
        self._library = library or Library()
        self._team = self._library.open_team(self, threads)
        self._join_cpu(streams)
        self._on_host: list[HostMatrix] = []
        self._bias_bytes = 0
        self._speeds: Speeds | None = None
        self._unpinned: list[tuple[int, str]] = []  # bytes, and the driver's reason

    def _join_cpu(self, streams: bool) -> None:
        self._errands = Errands(self._recorder, self._device, self._library, self._team)
        self._streamer = Streamer(self._recorder)
        streamer = self._streamer if streams else None
        self._products = HybridProducts(self._recorder, self._tuning, self._errands, streamer)

    def sibling(self, limits: Limits, hidden: int) -> Self:
        """The two take turns with one team, since the card posts one errand at a time."""
        other = super().sibling(limits, hidden)
        other._join_cpu(streams=False)
        return other

    def matrix(self, weight: Weight, on_host: bool = False) -> Matrix:
        if on_host:
            self._on_host.append(load_host_matrix(self._library, self._team, weight))
            return self._on_host[-1]
        matrix = super().matrix(weight)
        unmap(weight.data)  # host memory is short here
        return matrix

    def finish(self, matrix: Matrix, activation: Activation, bias: HostFloats | None) -> Matrix:
        """Either side may multiply by a host matrix, so both get its bias."""
        matrix = super().finish(matrix, activation, bias)
        if not isinstance(matrix, HostMatrix):
            return matrix
        kept = None if bias is None else self._library.keep(bias)
        self._bias_bytes += 0 if bias is None else bias.nbytes
        return replace(matrix, tiles=replace(matrix.tiles, activation=activation, bias=kept))

    def host_bytes(self) -> int:
        matrices = sum(matrix.tiles.data.size for matrix in self._on_host)
        return super().host_bytes() + matrices + self._bias_bytes

    def findings(self) -> Iterator[tuple[int, str]]:
        """Levels and lines for the log."""
        if self._unpinned:
            sizes, reasons = zip(*self._unpinned, strict=True)
            refusal = f"the driver refused to pin {sum(sizes) >> 20:,} MiB ({reasons[0]})"
            yield logging.WARNING, f"{refusal}, so prompts take several times as long"
        if speeds := self._speeds:
            rate = f"weights reach the card at {speeds.bus / 1e9:.1f} GB/s"
            yield logging.INFO, f"{rate}, as fast as the CPU does {speeds.crossover:.0f} tokens"

    def _look_up(self, out: Floats, table: Matrix) -> None:
        if isinstance(table, HostMatrix):
            self._errands.look_up(out, table, self._sampler.last_samples.ptr)
            self._recorder.catch_up()
        else:
            super()._look_up(out, table)

    def _arenas(self) -> list[Arena]:
        return [*super()._arenas(), self._streamer.ring, self._streamer.repacked]

    def _allocate_scratch(self, forward: Forward) -> None:
        super()._allocate_scratch(forward)
        self._errands.jobs.clear()
        self._scratch.append(self._device.allocate_host(self._errands.parcels.peak))
        self._errands.parcels.commit(self._scratch[-1].ptr)

    def _tune(self, progress: Callable[[], None]) -> None:
        """Weights are pinned last, since only they can do without."""
        ring, streamed = self._streamer.ring, self._streamer.matrices
        if not streamed:
            return
        for matrix in streamed:
            if reason := self._device.pin(self, matrix.tiles.data):
                self._unpinned.append((matrix.tiles.data.size, reason))
            progress()
        # The last is the likeliest not to be pinned.
        largest = max(reversed(streamed), key=lambda matrix: matrix.tiles.data.size)
        ring.release()
        landing = ring.take(0), ring.peak
        self._speeds = measure_speeds(self._device, self._library, self._team, largest, *landing)
        chosen = self._tuning.crossover_rows
        self._products.crossover = self._speeds.crossover if chosen is None else chosen

    def _make_programs(self, forward: Forward, progress: Callable[[], None]) -> Programs:
        """All at once: tuning has changed the kernels, and the CPU's thread reads the errands."""
        recordings = self._record_all(forward)
        self._load_kernels(progress)
        programs = Programs(recordings, partial(self._from_recording, forward, recordings))
        while programs.prepare_more():
            progress()
        return programs

    def _from_recording(
        self, forward: Forward, recordings: dict[Key, list[Call]], key: Key
    ) -> Callable[[], None]:
        """`forward` keeps the memory allocated."""
        return self._program(recordings.pop(key))

    def _program(self, calls: Sequence[Call]) -> Callable[[], None]:
        queue, count = super()._program(hoist_prefetches(calls)), count_errands(calls)
        expect = self._errands.expect

        def run() -> None:
            expect(count)
            queue()

        return run
