"""The process that loads a program once, and forks a limited child for each socket it is sent.

A child answers the calls on its socket. The nursery keeps that socket too: it kills the child when
the caller hangs up, and tells the caller when the child dies.
"""

import gc
import os
import resource
import select
import signal
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NoReturn

Handler = Callable[[bytes], bytes]

MAX_MEMORY_BYTES = 256 << 20  # beyond what a child shares with the nursery
MAX_STACK_BYTES = 32 << 20
CALL = struct.Struct("Id?")  # its size, the CPU seconds it may take, and whether it is costly
ANSWER = struct.Struct("IB")  # its size and its `Outcome`

# A child that has passed either of these gives way to other processes, and gets no other job.
_COSTLY_SECONDS = 0.05
_COSTLY_BYTES = 16 << 20
_COSTLY_NICENESS = 19


class Outcome(IntEnum):
    DONE = 0
    DONE_AND_SPENT = 1
    OUT_OF_TIME = 2
    OUT_OF_MEMORY = 3
    OUT_OF_STACK = 4
    FAILED = 5
    KILLED = 6  # from outside, so its input is not to blame


_DEATHS = {
    -signal.SIGPROF: Outcome.OUT_OF_TIME,
    -signal.SIGABRT: Outcome.OUT_OF_MEMORY,  # how Rust meets a failed allocation
    -signal.SIGSEGV: Outcome.OUT_OF_STACK,
    -signal.SIGKILL: Outcome.KILLED,
}


def serve(load: Callable[[bytes], Handler]) -> None:
    """Standard input is a socket. It brings a file for `load`, and then the children's sockets."""
    # A service manager may signal the whole server, which still needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = socket.socket(fileno=0)
    with open(socket.recv_fds(control, 1, 1)[1][0], "rb") as file:
        nursery = _Nursery(load(file.read()))
    gc.freeze()  # or a child's first collection copies every page
    nursery.run(control)


class _Nursery:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._lines: dict[int, socket.socket] = {}  # by the child's pid

    def run(self, control: socket.socket) -> None:
        deaths, alarm = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(alarm)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            poller = select.poll()
            poller.register(control, select.POLLIN)
            poller.register(deaths, select.POLLIN)
            for line in self._lines.values():
                poller.register(line, select.POLLHUP)
            ready = dict(poller.poll())
            for pid in [pid for pid, line in self._lines.items() if line.fileno() in ready]:
                self._kill(pid)
            if deaths in ready:
                os.read(deaths, 4096)
                self._report_deaths()
            if control.fileno() in ready:
                message, descriptors, *_ = socket.recv_fds(control, 1, 1)
                if not message:
                    break
                self._fork(socket.socket(fileno=descriptors[0]))
        for pid in list(self._lines):
            self._kill(pid)

    def _fork(self, line: socket.socket) -> None:
        if pid := os.fork():
            self._lines[pid] = line
            return
        try:
            for other in self._lines.values():
                other.close()
            _confine()
            _answer(line, self._handler)
        except MemoryError:
            os.abort()
        finally:
            os._exit(1)

    def _kill(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        self._lines.pop(pid).close()

    def _report_deaths(self) -> None:
        while self._lines:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            outcome = _DEATHS.get(os.waitstatus_to_exitcode(status), Outcome.FAILED)
            with self._lines.pop(pid) as line, suppress(OSError):
                line.send(ANSWER.pack(0, outcome), socket.MSG_DONTWAIT)


def _confine() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 2)  # A panic's message may quote the client's text.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for kind, limit in (
        (resource.RLIMIT_AS, mapped + MAX_MEMORY_BYTES),
        (resource.RLIMIT_STACK, MAX_STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        soft = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (soft, hard))


def _answer(line: socket.socket, handler: Handler) -> NoReturn:
    """Raises once the caller has hung up."""
    calls, is_spent = line.makefile("rb"), False
    most_bytes = _peak_bytes() + _COSTLY_BYTES
    while True:
        size, seconds, is_costly = CALL.unpack(calls.read(CALL.size))
        call, started = calls.read(size), time.process_time()
        if is_costly:
            os.nice(_COSTLY_NICENESS)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
        answer = handler(call)
        signal.setitimer(signal.ITIMER_PROF, 0)
        is_slow = time.process_time() - started > _COSTLY_SECONDS
        if not is_spent and (is_costly or is_slow or _peak_bytes() > most_bytes):
            is_spent = True
            os.nice(_COSTLY_NICENESS)
        outcome = Outcome.DONE_AND_SPENT if is_spent else Outcome.DONE
        line.sendall(ANSWER.pack(len(answer), outcome) + answer)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
