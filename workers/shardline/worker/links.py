"""How activations get from one stage to the next. `nccl.py` has the way between two GPUs."""

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from shardline.kernels.backend import Backend, Frame
from shardline.worker.channels import Inbox, Outbox

# A link's methods run on the launching thread. They leave all waiting to the functions that they
# return, which the replying thread calls.


class LinkBroken(Exception):
    """A neighbour is gone. The stage that sees this is itself sound."""


class Source(Protocol):
    def receive(self, frame: Frame) -> Callable[[], None] | None:
        """Fill the residual stream. What this returns, if anything, waits until it is filled."""


class Sink(Protocol):
    def send(self, frame: Frame) -> Callable[[], float]:
        """What this returns sees the step out, and gives the seconds that it spent sending."""


class SocketSource:
    def __init__(self, backend: Backend, inbox: Inbox[bytes]) -> None:
        self._backend = backend
        self._inbox = inbox

    def receive(self, frame: Frame) -> None:
        hidden = np.frombuffer(self._inbox.receive(), np.float32)
        self._backend.write(frame, hidden.reshape(len(frame.batch.tokens), -1))


class SocketSink:
    def __init__(self, backend: Backend, outbox: Outbox) -> None:
        self._backend = backend
        self._outbox = outbox

    def send(self, frame: Frame) -> Callable[[], float]:
        read = self._backend.read(frame)

        def finish() -> float:
            hidden = read()
            start = time.monotonic()
            self._outbox.send(np.ascontiguousarray(hidden).data)
            return time.monotonic() - start

        return finish
