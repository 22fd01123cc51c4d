"""Threads for a request's slow parts, in which cheap work never waits for costly work."""

import asyncio
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardline.gateway.text.checks import Interrupted

T = TypeVar("T")

# In a lane, work lets smaller work pass for two seconds for each doubling of its size from here.
# That is 22 s for the largest body, so even a lane that never empties starves nothing.
_SMALL_BYTES = 8 << 10


class TooCostly(Interrupted):
    """The work has used up its lane's time, and starts again in the next."""


@dataclass
class Allowance:
    """What work may spend in its lane."""

    seconds: float  # of CPU time
    is_last: bool  # whether no lane would allow more
    is_abandoned: bool = False
    started: float = 0.0  # by its thread's clock

    def check(self) -> None:
        if self.is_abandoned:
            raise Interrupted
        if not self.is_last and time.thread_time() - self.started > self.seconds:
            raise TooCostly


@dataclass
class _Turn(Generic[T]):
    work: Callable[[Allowance], T] | None
    allowance: Allowance
    outcome: Future[T]


class Lane:
    def __init__(self, name: str, threads: int, max_bytes: float, seconds: float) -> None:
        self.max_bytes = max_bytes
        self.seconds = seconds
        self._threads = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._queue: list[tuple[float, int, _Turn[Any]]] = []
        self._serials = itertools.count()

    async def run(self, work: Callable[[Allowance], T], size: int, is_last: bool) -> T:
        turn: _Turn[T] = _Turn(work, Allowance(self.seconds, is_last), Future())
        rank = time.monotonic() + 2 * math.log2(1 + size / _SMALL_BYTES)
        with self._lock:
            heapq.heappush(self._queue, (rank, next(self._serials), turn))
        self._threads.submit(self._take_turn)
        try:
            return await asyncio.wrap_future(turn.outcome)
        finally:
            turn.allowance.is_abandoned, turn.work = True, None  # which frees the request's body
            del turn  # An error's traceback holds this frame, and the turn holds the error.

    def _take_turn(self) -> None:
        with self._lock:
            *_, turn = heapq.heappop(self._queue)
        if (work := turn.work) and turn.outcome.set_running_or_notify_cancel():
            turn.allowance.started = time.thread_time()
            try:
                turn.outcome.set_result(work(turn.allowance))
            except (Exception, Interrupted) as error:
                turn.outcome.set_exception(error)
                del turn


class Lanes:
    def __init__(self, *lanes: Lane) -> None:
        """From the cheapest work to the costliest."""
        self._lanes = lanes

    async def run(self, work: Callable[[Allowance], T], size: int) -> T:
        """`work` may be run anew in each lane. Cancelling stops it at its next check."""
        *earlier, last = self._lanes
        for lane in earlier:
            if size <= lane.max_bytes:
                with suppress(TooCostly):
                    return await lane.run(work, size, is_last=False)
        return await last.run(work, size, is_last=True)
