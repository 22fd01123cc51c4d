"""Records a model on a GPU, and runs its steps.

The model is recorded for each bucket of batch sizes, and a step replays two recordings: the layers
for its bucket, and the head for its number of outputs. `prepare` only sizes scratch and loads
kernels for all of them. Each is made at its first use, or in idle time.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shardline.kernels import batch as host
from shardline.kernels.backend import Forward, Norm
from shardline.kernels.batch import Batch, Limits, Outputs
from shardline.kernels.caches import CacheSizes, Region
from shardline.kernels.cuda.attention import Attention
from shardline.kernels.cuda.chain_launches import ChainLauncher, mail_bytes, most_rows_for
from shardline.kernels.cuda.deltanet import DeltaNet
from shardline.kernels.cuda.launch import Call, Launch
from shardline.kernels.cuda.moves import MOVES, Mover
from shardline.kernels.cuda.products import Products
from shardline.kernels.cuda.programs import Key, Programs
from shardline.kernels.cuda.recorder import ROWS, Recorder
from shardline.kernels.cuda.residual import Residual
from shardline.kernels.cuda.sampler import Sampler
from shardline.kernels.cuda.step import Bucket, Frame, StepTables, padded
from shardline.kernels.cuda.tensors import Arena, Floats, Vector
from shardline.kernels.cuda.tuning import Tuning

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device


class Runner:
    """A back end without its ops."""

    _may_chain = True

    def __init__(
        self,
        limits: Limits,
        hidden: int,
        device: "Device | None" = None,
        tuning: Tuning | None = None,
    ) -> None:
        if device is None:
            from shardline.kernels.cuda.device import Device

            device = Device()
        self._device, self._tuning = device, tuning or Tuning()
        self.stream = device.stream
        self._last_samples = device.allocate(4 * limits.remembered)
        chains = self._may_chain and device.target.chains and self._tuning.chains
        size = mail_bytes(hidden)
        self._mail = Vector(device.allocate(size), size) if chains else None
        self._set_up(limits, hidden)

    def _set_up(self, limits: Limits, hidden: int) -> None:
        """All that a sibling has of its own."""
        device, tuning = self._device, self._tuning
        self._limits, self._width = limits, hidden
        self._tables = StepTables(device, 4 * limits.step_tokens * limits.picture_parts * hidden)
        step, chains = self._tables.pointer, None
        if self._mail:
            chains = ChainLauncher(device.target, tuning, self._mail, step, most_rows_for(hidden))
        self._recorder = Recorder(device.target, step, tuning, chains)
        self._residual = Residual(self._recorder)
        self._products = Products(self._recorder, tuning)
        self._attention = Attention(self._recorder, self._tables, tuning)
        self._deltanet = DeltaNet(self._recorder)
        self._sampler = Sampler(device, self._recorder, limits, self._last_samples)
        most_rows = Bucket.of(Bucket.most_rows(limits), True, limits).rows
        self._hidden = device.allocate(4 * most_rows * hidden)
        self._mover = Mover(device.copier, limits)
        self._scratch: list[Any] = []
        self._layers: list[Call] | None = None  # once the head is being recorded
        self._buckets: dict[Key, Bucket] = {}  # the one whose recording gives each program
        self._examples: dict[object, Call] = {}  # of each kernel, and of cuBLAS

    @property
    def limits(self) -> Limits:
        return self._limits

    def sibling(self, limits: Limits, hidden: int) -> Self:
        other = copy(self)
        other._set_up(limits, hidden)
        return other

    def cache_sizes(self) -> CacheSizes:
        return self._mover.caches.sizes

    def prepare(self, forward: Forward, progress: Callable[[], None]) -> Forward:
        self._device.release_unused()
        self._allocate_scratch(forward)
        self._tune(progress)
        return self._make_programs(forward, progress)

    def memory_bytes(self) -> int:
        return self._device.allocated_bytes()

    def host_bytes(self) -> int:
        return self._device.host_bytes

    def upload(self, batch: Batch) -> Frame:
        self._mover.begin_step(batch)
        bucket = self._tables.upload(batch, self._limits)
        return self._frame(batch, bucket, padded(len(batch.outputs)))

    def write(self, frame: Frame, hidden: host.Floats) -> None:
        self._device.write(frame.hidden.pointer, np.asarray(hidden, np.float32))

    def read(self, frame: Frame, norm: Norm | None = None) -> Callable[[], host.Floats]:
        rows = replace(frame.hidden, rows=len(frame.batch.tokens))
        size = 4 * rows.rows * rows.width
        if norm:
            memory = self._device.allocate(size, temporary=True)
            rows, hidden = replace(rows, pointer=memory.ptr), rows
            self._residual.norm(hidden, norm, rows)
            self._device.program(self._recorder.take())()
        read = self._device.read(rows.pointer, size)
        return lambda: read().view(np.float32).reshape(rows.rows, rows.width)

    def outputs(self, frame: Frame) -> Callable[[], Outputs]:
        return self._sampler.read(frame.batch, frame.output_rows)

    def release(self) -> None:
        self._recorder.catch_up()
        self._recorder.arena.release()
        self._products.launch.only_kept_rows = False

    def _make_programs(self, forward: Forward, progress: Callable[[], None]) -> Programs:
        self._load_kernels(progress)
        # Recordings hold only addresses, so `forward` is what keeps their memory allocated.
        return Programs(self._buckets, partial(self._make_program, forward))

    def _make_program(self, forward: Forward, key: Key) -> Callable[[], None]:
        return self._program(self._record(forward, self._buckets[key])[key])

    def _load_kernels(self, progress: Callable[[], None]) -> None:
        progress()
        calls = list(self._examples.values())
        modules = (call.module for call in calls if isinstance(call, Launch))
        self._device.load([ROWS, MOVES, *modules], progress)
        # Never run. The driver loads a function when it is looked up, and may wait for the card.
        self._device.program(calls)

    def _cache(self, size: int, on_host: bool = False) -> Region:
        """Kernels reach pinned host memory as they do their own, at the speed of the bus."""
        memory = self._device.allocate_host(size) if on_host else self._device.allocate(size)
        return Region(memory.ptr, memory)

    def _arenas(self) -> list[Arena]:
        own = self._products.expanded, self._attention.chunks, self._residual.unfinished
        return [self._recorder.arena, self._residual.arena, *own]

    def _tune(self, progress: Callable[[], None]) -> None:
        """The place to measure whatever the final recordings depend on."""

    def _program(self, calls: Sequence[Call]) -> Callable[[], None]:
        return self._device.program(calls, graph=True)

    def _allocate_scratch(self, forward: Forward) -> None:
        """A first recording, on false addresses, tells how much each arena needs."""
        self._mover.caches.pad(self._cache)
        self._record_all(forward)
        for arena in (arena for arena in self._arenas() if arena.peak):
            self._scratch.append(self._device.allocate(arena.peak))
            arena.commit(self._scratch[-1].ptr)

    def _frame(self, batch: Batch, bucket: Bucket, output_rows: int) -> Frame:
        hidden = Floats(self._hidden.ptr, bucket.rows, self._width, self._width)
        return Frame(batch, hidden, bucket, output_rows)

    def _record_all(self, forward: Forward) -> dict[Key, list[Call]]:
        """The layers' calls by bucket, and the head's by its rows."""
        recordings: dict[Key, list[Call]] = {}
        self._examples.clear()
        for bucket in Bucket.all_of(self._limits):
            for key, calls in self._record(forward, bucket).items():
                recordings[key], self._buckets[key] = calls, bucket
                for call in calls:
                    kind = (call.module, call.kernel) if isinstance(call, Launch) else type(call)
                    self._examples[kind] = call
        return recordings

    def _record(self, forward: Forward, bucket: Bucket) -> dict[Key, list[Call]]:
        batch = Batch(outputs=np.zeros(1, host.OUTPUT))
        frame = self._frame(batch, bucket, min(bucket.rows, padded(self._limits.outputs)))
        self._residual.begin()
        forward(frame)
        self._residual.settle(frame.hidden)
        self.release()
        last, layers, self._layers = self._recorder.take(), self._layers, None
        if layers is None:
            return {bucket: last, frame.output_rows: []}
        return {bucket: layers, frame.output_rows: last}
