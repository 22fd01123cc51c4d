"""An encoder's scheduler: whole inputs share a step, in the order of their arrival."""

from array import array
from collections import OrderedDict, deque
from typing import NamedTuple

import numpy as np

from shardline.engine.plan import ReplicaPlan
from shardline.engine.request import NOT_FINITE, Request, Update
from shardline.engine.statistics import Counters, Load
from shardline.model.purpose import POOLINGS
from shardline.worker.wire import Inputs, Step, StepResult

_MOST_IN_FLIGHT = 2  # one on the device, and one that waits there


class _Input(NamedTuple):
    request: Request
    arrived: float
    alone: bool


class InputScheduler:
    """It is driven as a `Scheduler` is."""

    def __init__(self, plan: ReplicaPlan, counters: Counters) -> None:
        self._usual_rows, self._most_inputs = plan.usual_step_tokens, plan.max_running
        self._counters = counters
        self._waiting: OrderedDict[int, _Input] = OrderedDict()
        self._running: dict[int, float] = {}  # the seconds that each has waited
        self._in_flight: deque[dict[int, int]] = deque()  # each input's tokens
        self._updates: dict[int, Update] = {}

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting))

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def add(
        self, id: int, request: Request, emitted: list[int], now: float, alone: bool = False
    ) -> None:
        if request.pooling is None:
            self._updates[id] = Update(finish="error", error="An encoder generates no text.")
        else:
            self._waiting[id] = _Input(request, now, alone)

    def cancel(self, id: int) -> None:
        for known in (self._waiting, self._running, self._updates):
            known.pop(id, None)

    def take_updates(self) -> dict[int, Update]:
        updates, self._updates = self._updates, {}
        return updates

    def schedule(self, now: float) -> Step | None:
        if len(self._in_flight) >= _MOST_IN_FLIGHT or not (chosen := self._choose()):
            return None
        tokens, types, lengths, poolings = array("i"), [], {}, []
        for id in chosen:
            request, arrived, _ = self._waiting.pop(id)
            tokens.fromlist(request.prompt)
            types.append(request.types or bytes(len(request.prompt)))
            poolings.append(POOLINGS.index(request.pooling))
            lengths[id], self._running[id] = len(request.prompt), now - arrived
        self._in_flight.append(lengths)
        return Step(inputs=Inputs(tokens.tobytes(), b"".join(types), [*lengths.values()], poolings))

    def complete(self, result: StepResult, seconds: float) -> list[tuple[int, list[int]]]:
        """No input ever waits for a mask."""
        lengths, counters = self._in_flight.popleft(), self._counters
        counters.steps += 1
        counters.step_sequences += len(lengths)
        counters.prompt_tokens += sum(lengths.values())
        counters.prompt_seconds += seconds
        counters.longest_sequence = max(counters.longest_sequence, *lengths.values())
        for id, vectors in zip(lengths, result.sums, strict=True):
            if (waited := self._running.pop(id, None)) is None:
                continue
            update = self._updates[id] = Update(cached_tokens=0, queue_seconds=waited)
            if np.isfinite(np.frombuffer(vectors, np.float32)).all():
                update.embedding, update.finish = vectors, "length"
            else:
                update.finish, update.error = "error", NOT_FINITE
        return []

    def _choose(self) -> list[int]:
        """An input that is longer than the usual step has one to itself."""
        chosen: list[int] = []
        rows = self._usual_rows
        for id, (request, _, alone) in self._waiting.items():
            rows -= len(request.prompt)
            if chosen and (rows < 0 or alone or len(chosen) == self._most_inputs):
                break
            chosen.append(id)
            if alone:
                break
        return chosen
