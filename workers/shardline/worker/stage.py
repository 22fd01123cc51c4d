"""A stage's process: it loads its layers once, and then serves one epoch after another.

An epoch is `open`, `run` and `stop`. Calls come on several threads.
"""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shardline.kernels.backend import Backend
from shardline.kernels.batch import Limits
from shardline.kernels.stacks import MakeStack
from shardline.model.checkpoint import Checkpoint
from shardline.model.drafter import DrafterSource
from shardline.model.encoder.bert import Bert
from shardline.model.encoder.config import is_encoder, read_bert_config
from shardline.model.encoder.tower import Tower
from shardline.model.errors import ModelError
from shardline.model.families import read_config
from shardline.model.file import ModelFile, Stamp
from shardline.model.host import NO_SHARE, HostShare
from shardline.model.projector_source import Projector
from shardline.model.rope import RopeOverride
from shardline.model.shard import Shard
from shardline.worker.channels import Channels, Inbox, Network, Stopped
from shardline.worker.devices import interconnect
from shardline.worker.devices.names import CPU
from shardline.worker.encoder_loop import EncoderLoop
from shardline.worker.links import LinkBroken, Sink, SocketSink, SocketSource, Source
from shardline.worker.loop import StageLoop
from shardline.worker.phases import Phases
from shardline.worker.tower import Features, Studio
from shardline.worker.wire import Step

if TYPE_CHECKING:
    from shardline.kernels.cuda.device import Device
    from shardline.worker.nccl import NcclLink

_CPU_NICENESS = 5


@dataclass(frozen=True)
class StageSpec:
    model: Path
    rope: RopeOverride
    limits: Limits
    index: int
    last: bool
    layers: range
    device: str  # a CUDA stage's environment shows it its own card only
    threads: int
    host: HostShare = NO_SHARE
    drafter: DrafterSource | None = None  # which only the last stage loads
    projector: Projector | None = None  # whose tower only the first stage loads


@dataclass(frozen=True)
class Progress:
    """Differs from the one before for as long as loading gets anywhere."""

    pid: int
    loaded_bytes: int = 0
    total_bytes: int = 0
    ticks: int = 0


@dataclass(frozen=True)
class Addresses:
    steps: str
    activations: str


@dataclass(frozen=True)
class NcclRank:
    id: bytes
    rank: int
    ranks: int
    receives: bool
    sends: bool


@dataclass(frozen=True)
class Wiring:
    engine: str
    next_stage: str | None  # where it listens for activations
    nccl: NcclRank | None


class Stage:
    def __init__(self, spec: StageSpec) -> None:
        self._spec = spec
        self._progress = Progress(os.getpid())
        self._phases = Phases()
        self._device = ThreadPoolExecutor(1, "device")  # a back end is driven by one thread
        self._replier = ThreadPoolExecutor(1, "reply")
        self._beside: ThreadPoolExecutor | None = None  # for a CPU's tower in a GPU's stage
        self._card: Device | None = None
        self._encoder: Bert | None = None  # in place of a shard
        self._tower: Tower | None = None
        self._checkpoint: Checkpoint | None = None  # from `open_model` until it is loaded
        self._files: tuple[ModelFile, ...] = ()
        self._channels: Channels | None = None
        self._nccl: NcclLink | None = None
        # By default, a result could wait 5 ms for the launching thread to give up the GIL.
        sys.setswitchinterval(0.0002)

    def import_libraries(self) -> None:
        """A GPU's. Importing them makes no context."""
        if self._spec.device != CPU:
            import_module("shardline.kernels.cuda.device")

    def open_model(self, fingerprint: str) -> list[Stamp]:
        """Settles which files `load` and `digests` read, whatever comes to their path later."""
        self._checkpoint = Checkpoint.open(self._spec.model)
        if self._checkpoint.fingerprint != fingerprint:
            raise ModelError.not_original(self._spec.model)
        self._files = self._checkpoint.files
        return [file.opened for file in self._files]

    def digests(self) -> list[str]:
        return [file.digest(self._tick) for file in self._files]

    def load(self) -> list[Stamp]:
        """Returns the files' stamps as they are afterwards."""
        self._phases = Phases()
        gc.disable()  # Loading makes many objects and little garbage.
        try:
            self._device.submit(self._load).result()
        finally:
            gc.enable()
            self._checkpoint = None
            for file in self._files:
                file.check_unwritten()
        gc.freeze()  # or a full collection stalls a step now and then
        return [file.stamp() for file in self._files]

    def progress(self) -> Progress:
        return self._progress

    def phases(self) -> dict[str, float]:
        """The seconds of each part of `load`."""
        return self._phases.seconds

    def findings(self) -> list[tuple[int, str]]:
        """What loading learnt of the bus, as levels and lines for the server's log."""
        from shardline.kernels.hybrid.backend import HybridBackend

        backend = self._shard.backend
        return list(backend.findings()) if isinstance(backend, HybridBackend) else []

    def nccl_problem(self) -> str | None:
        return interconnect.nccl_problem()

    def nccl_id(self) -> bytes:
        from shardline.worker import nccl

        return self._device.submit(nccl.unique_id).result()

    def open(self, network: Network) -> Addresses:
        if network.host and self._spec.device != CPU:
            os.environ.update(interconnect.nccl_interface(network.host))
        self._channels = Channels(network)
        self._steps: Inbox[Step] = self._channels.inbox(Step)
        self._activations: Inbox[bytes] = self._channels.inbox(bytes)
        return Addresses(self._steps.address, self._activations.address)

    def run(self, wiring: Wiring) -> str | None:
        """Serve until stopped, or until a link breaks, which it describes. A fault raises."""
        try:
            self._device.submit(self._run, wiring).result()
        except LinkBroken as error:
            return str(error)
        except Stopped:
            pass
        return None

    def stop(self) -> None:
        """Returns once the device is idle. On one that hangs, it never does."""
        if channels := self._channels:
            channels.stop()
            self._abort_nccl()
            self._device.submit(self._abort_nccl).result()  # in case it was still linking
            self._replier.submit(channels.close).result()
            self._channels = None

    def _load(self) -> None:
        spec = self._spec
        checkpoint = self._checkpoint or Checkpoint.open(spec.model)
        self.import_libraries()
        self._phases.end("imports")
        if is_encoder(checkpoint):
            self._load_encoder(checkpoint)
            return
        config = read_config(checkpoint, spec.rope, spec.limits.context)
        self._hidden = config.hidden
        backend = self._create_backend()
        self._phases.end("device")
        part = spec.layers, spec.index == 0, spec.last
        drafter = spec.drafter.open(checkpoint, config) if spec.drafter and spec.last else None
        self._shard = Shard(checkpoint, config, *part, backend, self._advance, spec.host, drafter)
        self._phases.end("kernels")
        if spec.projector and spec.index == 0:
            self._load_tower(spec.projector)
            self._phases.end("tower")

    def _load_encoder(self, checkpoint: Checkpoint) -> None:
        config, make = read_bert_config(checkpoint), self._stack_maker(self._open_device())
        self._phases.end("device")
        self._encoder = Bert(checkpoint, config, make, self._spec.limits.step_tokens, self._advance)
        self._phases.end("kernels")

    def _load_tower(self, projector: Projector) -> None:
        card = self._card
        make = self._stack_maker(card if projector.offload else None)
        load = partial(projector.load, make, lambda *_: self._tick())
        if card and not projector.offload:
            niceness = 0 if self._spec.host.matrices else _CPU_NICENESS  # or it is inherited
            self._beside = ThreadPoolExecutor(1, "tower", os.nice, (niceness,))
            self._tower = self._beside.submit(load).result()
            return
        self._tower = tower = load()
        if card:  # so that the first picture does not wait for cuBLAS to start
            side = tower.config.image_size or tower.config.row_side
            tower.start(np.zeros((side, side, 3), np.uint8)).rows()

    def _stack_maker(self, card: "Device | None") -> MakeStack:
        if card:
            from shardline.kernels.cuda.stack import CudaStack

            return partial(CudaStack, device=card)
        from shardline.kernels.cpu.stack import CpuStack

        return partial(CpuStack, threads=self._spec.threads)

    def _open_device(self) -> "Device | None":
        """A GPU's stage gets its card."""
        spec = self._spec
        if spec.device == CPU or spec.host.matrices:
            # For this thread and the team that it starts. They fill every core, and the gateway
            # and engine must get in between.
            os.nice(_CPU_NICENESS)
        if spec.device == CPU:
            return None
        from shardline.kernels.cuda.device import Device

        self._card = Device()
        return self._card

    def _create_backend(self) -> Backend:
        spec, card = self._spec, self._open_device()
        if card is None:
            from shardline.kernels.cpu.backend import CpuBackend

            return CpuBackend(spec.limits, self._hidden, spec.threads)
        if spec.host.matrices:
            from shardline.kernels.hybrid.backend import HybridBackend

            return HybridBackend(spec.limits, self._hidden, spec.threads, spec.host.streams, card)
        from shardline.kernels.cuda.backend import CudaBackend

        return CudaBackend(spec.limits, self._hidden, card)

    def _tick(self) -> None:
        self._progress = replace(self._progress, ticks=self._progress.ticks + 1)

    def _advance(self, loaded_bytes: int, total_bytes: int) -> None:
        if loaded_bytes != self._progress.loaded_bytes:
            self._phases.end("weights")
        elif loaded_bytes == total_bytes and "recording" not in self._phases.seconds:
            self._phases.end("recording")
        self._progress = Progress(os.getpid(), loaded_bytes, total_bytes, self._progress.ticks + 1)

    def _run(self, wiring: Wiring) -> None:
        channels = self._channels
        if channels is None:
            raise Stopped
        engine = channels.outbox(wiring.engine)
        loop = (
            EncoderLoop(self._encoder, engine, self._spec.device == CPU)
            if self._encoder
            else StageLoop(self._spec.index, self._shard, engine, *self._link(channels, wiring))
        )
        replies = self._replier.submit(loop.reply)
        replies.add_done_callback(lambda _: channels.stop())
        try:
            loop.launch(self._steps)
        except Stopped:
            replies.result()  # a fault of the device is raised here
            raise

    def _link(
        self, channels: Channels, wiring: Wiring
    ) -> tuple[Source | None, Sink | None, Features | None]:
        backend = self._shard.backend
        source: Source | None = None
        sink: Sink | None = None
        if rank := wiring.nccl:
            from shardline.worker.nccl import NcclLink

            self._nccl = NcclLink(backend, rank.id, rank.rank, rank.ranks)
            source = self._nccl if rank.receives else None
            sink = self._nccl if rank.sends else None
        if source is None and self._spec.index > 0:
            source = SocketSource(backend, self._activations)
        # Features are added after layer i if there is a part i + 1.
        layers, parts = self._spec.layers, self._spec.limits.picture_parts
        passes_on, onward = layers.stop + 1 < parts, None
        if wiring.next_stage and (sink is None or passes_on):
            onward = channels.outbox(wiring.next_stage)
            sink = sink or SocketSink(backend, onward)
        features = None
        if self._tower or layers.start + 1 < parts:
            origin = Studio(self._tower, self._beside) if self._tower else self._activations
            features = Features(origin, onward if passes_on else None)
        return source, sink, features

    def _abort_nccl(self) -> None:
        # Steps then finish on whatever is in their buffers. So only `stop` may do this: by then,
        # the gateway has ceased to listen to the epoch.
        if self._nccl:
            self._nccl.abort()
