"""Activations from GPU to GPU, on the back end's stream and with no host copy.

All NCCL stages of a pipeline share one communicator, so that one `abort` frees a stage's stream
whether it is stuck in a send or in a receive. Import this only on a GPU stage.
"""

import threading
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import nccl

from shardline.kernels.backend import Backend
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.step import Frame
from shardline.worker.links import LinkBroken


def unique_id() -> bytes:
    """The process that calls this hosts the meeting point of the communicator's ranks."""
    if not nccl.available:
        raise RuntimeError("NCCL is not installed: reinstall the CUDA extra, or use --link socket")
    return bytes(nccl.get_unique_id())


class NcclLink:
    """Both a `Source` and a `Sink`. Ranks are in the order of their stages."""

    def __init__(self, backend: Backend, id: bytes, rank: int, ranks: int) -> None:
        """Blocks until every rank has come."""
        assert isinstance(backend, CudaBackend)  # whose stream and addresses NCCL needs
        self._backend = backend
        self._rank = rank
        self._lock = threading.Lock()  # `abort` frees the communicator under any call in progress
        self._communicator: Any = _guarded(nccl.NcclCommunicator, ranks, id, rank)

    def receive(self, frame: Frame) -> Callable[[], None]:
        self._transfer("recv", frame, self._rank - 1)
        arrived = cupy.cuda.Event(block=True, disable_timing=True)
        arrived.record(self._backend.stream)
        wait: Callable[[], None] = arrived.synchronize
        return wait

    def send(self, frame: Frame) -> Callable[[], float]:
        # Marked before the send, which cannot end while the next stage is late.
        computed = self._backend.outputs(frame)
        self._transfer("send", frame, self._rank + 1)

        def finish() -> float:
            computed()
            return 0.0  # the next stage counts the transfer, as part of its wait

        return finish

    def abort(self) -> None:
        """End transfers that wait for a lost peer. Any thread may call this, more than once."""
        with self._lock:
            if self._communicator is not None:
                self._communicator.abort()
                self._communicator = None

    def _transfer(self, direction: str, frame: Frame, peer: int) -> None:
        floats = len(frame.batch.tokens) * frame.hidden.width
        with self._lock:
            if self._communicator is None:
                raise LinkBroken("NCCL was aborted")
            call = getattr(self._communicator, direction)
            stream = self._backend.stream.ptr
            _guarded(call, frame.hidden.pointer, floats, nccl.NCCL_FLOAT32, peer, stream)


def _guarded(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except nccl.NcclError as error:
        raise LinkBroken(f"NCCL failed: {error}") from error
