"""An engine's view of its stages: it sends them steps, and times their answers."""

from shardline.engine.statistics import StageCounters
from shardline.worker.channels import Outbox
from shardline.worker.wire import Reply, Step


class Stalled(Exception):
    def __init__(self, stage: int) -> None:
        self.stage = stage


class Pipeline:
    def __init__(self, stages: list[Outbox], counters: list[StageCounters], now: float) -> None:
        self._stages = stages
        self._counters = counters
        self._owed = [0] * len(stages)  # answers
        self._last_move = now
        self._last_result = now

    @property
    def is_idle(self) -> bool:
        return not any(self._owed)

    def idle_seconds(self, now: float) -> float:
        return 0.0 if any(self._owed) else now - self._last_move

    def send(self, step: Step, now: float) -> None:
        if not any(self._owed):
            self._last_move = self._last_result = now
        if step.tower:
            self._owed[0] += 1
            self._stages[0].send(step)
            return
        self._owed = [count + 1 for count in self._owed]
        for stage in self._stages[:-1]:
            stage.send(step.without_outputs())
        self._stages[-1].send(step)

    def take(self, reply: Reply, now: float) -> float:
        """For a result or a slice, gives the seconds that its step added to the busy time."""
        self._owed[reply.stage] -= 1
        self._last_move = now
        counters = self._counters[reply.stage]
        counters.steps += reply.steps
        counters.busy_seconds += reply.busy_seconds
        counters.link_seconds += reply.link_seconds
        counters.memory_bytes = reply.memory_bytes
        counters.stalled_seconds = 0.0
        seconds = now - self._last_result
        if reply.result or reply.encoded is not None:
            self._last_result = now
        return seconds

    def check(self, now: float, timeout: float) -> None:
        """The oldest unanswered step sits at the first of the stages that owe the most."""
        if most := max(self._owed):
            late = self._owed.index(most)
            self._counters[late].stalled_seconds = now - self._last_move
            if now - self._last_move > timeout:
                raise Stalled(late)
