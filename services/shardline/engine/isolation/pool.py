"""The caller's side of a nursery: children that are ready, and calls to them."""

import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardline.engine.isolation.nursery import (
    ANSWER,
    CALL,
    MAX_MEMORY_BYTES,
    MAX_STACK_BYTES,
    Outcome,
)

_MAX_IDLE = 16
_CHECK_MILLISECONDS = 20


class ChildLost(Exception):
    """It was killed from outside, or never started. Another one may do."""


class LimitPassed(Exception):
    """The call ended its child. The message is a predicate, such as "passes the limit of …"."""

    def __init__(self, outcome: Outcome, seconds: float) -> None:
        limits = {
            Outcome.OUT_OF_TIME: f"{seconds:g} s of CPU time",
            Outcome.OUT_OF_MEMORY: f"{MAX_MEMORY_BYTES >> 20} MiB of memory",
            Outcome.OUT_OF_STACK: f"{MAX_STACK_BYTES >> 20} MiB of stack",
        }
        limit = limits.get(outcome)
        super().__init__(f"passes the limit of {limit}" if limit else "crashed its process")
        self.is_time = outcome == Outcome.OUT_OF_TIME


class Child:
    """For one thread at a time."""

    def __init__(self, line: socket.socket) -> None:
        self.is_reusable = True
        self._line = line
        self._poller = select.poll()
        line.setblocking(False)

    def call(
        self, message: bytes, seconds: float, is_costly: bool, check: Callable[[], None]
    ) -> bytes:
        """`seconds` are CPU time. `check` is called while waiting, and may raise to give up."""
        self.is_reusable = False
        unsent = memoryview(CALL.pack(len(message), seconds, is_costly) + message)
        try:
            while unsent := unsent[self._line.send(unsent) :]:
                self._wait(select.POLLOUT, check)
            size, outcome = ANSWER.unpack(self._read(ANSWER.size, check))
            answer = self._read(size, check)
        except OSError as error:
            raise ChildLost from error
        if outcome == Outcome.KILLED:
            raise ChildLost
        if outcome > Outcome.DONE_AND_SPENT:
            raise LimitPassed(outcome, seconds)
        self.is_reusable = outcome == Outcome.DONE
        return answer

    def close(self) -> None:
        """Also ends the process, whatever it is doing."""
        self._line.close()

    def _read(self, size: int, check: Callable[[], None]) -> bytes:
        data = b""
        while len(data) < size:
            self._wait(select.POLLIN, check)
            if not (part := self._line.recv(size - len(data))):
                raise ChildLost
            data += part
        return data

    def _wait(self, event: int, check: Callable[[], None]) -> None:
        self._poller.register(self._line, event)
        while not self._poller.poll(_CHECK_MILLISECONDS):
            check()


class Pool:
    """Children of the program `module`, whose main calls `nursery.serve`. Threads may share it."""

    def __init__(self, module: str, setup: bytes) -> None:
        self._module = module
        self._setup = setup
        self._lock = threading.Lock()
        self._idle: list[Child] = []
        self._nursery: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def warm(self) -> None:
        """Have a child made ready in the background, so that no job waits for a start."""
        with self._lock:
            if not self._idle:
                self._idle.append(self._fork())

    @contextmanager
    def child(self) -> Iterator[Child]:
        with self._lock:
            child = self._idle.pop() if self._idle else self._fork()
        try:
            self.warm()
            yield child
        except ChildLost:
            self._close_idle()  # Whatever killed it may have met them too.
            raise
        finally:
            with self._lock:
                if child.is_reusable and self._nursery and len(self._idle) < _MAX_IDLE:
                    self._idle.append(child)
                else:
                    child.close()

    def close(self) -> None:
        """Ends all processes. A later job starts new ones."""
        self._close_idle()
        with self._lock:
            self._end_nursery()

    def _close_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def _fork(self) -> Child:
        ours, theirs = socket.socketpair()
        with theirs:
            if self._nursery is None or self._nursery[0].poll() is not None:
                self._end_nursery()
                self._nursery = self._start_nursery()
            with suppress(ConnectionError):  # If it dies just now, the first call will tell.
                socket.send_fds(self._nursery[1], [b"."], [theirs.fileno()])
        return Child(ours)

    def _start_nursery(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        control, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("setup"), "w+b") as file:
            file.write(self._setup)
            file.seek(0)
            socket.send_fds(control, [b"."], [file.fileno()])
            # In a group of its own, since Ctrl-C would interrupt its imports with a traceback.
            command = [sys.executable, "-P", "-m", self._module]
            return subprocess.Popen(command, stdin=theirs.fileno(), process_group=0), control

    def _end_nursery(self) -> None:
        if self._nursery:
            (process, control), self._nursery = self._nursery, None
            control.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)  # for it to kill its children, unless it is still loading
            process.kill()
            process.wait()
