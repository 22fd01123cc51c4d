"""Runs a stage's steps for one epoch.

One thread launches steps and another waits for them, so the next step is on the device before the
last one has been read. An urgent step has no other in flight, and stays with the first thread.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import numpy as np

from shardline.kernels.backend import Unfinished
from shardline.kernels.batch import Floats, Outputs
from shardline.model.shard import Pending, Shard
from shardline.worker.channels import Inbox, Outbox
from shardline.worker.links import Sink, Source
from shardline.worker.tower import Features, Studio
from shardline.worker.wire import Reply, Slice, Step, StepResult

_IDLE_MILLISECONDS = 30  # longer than a step that decodes


@dataclass(frozen=True)
class _Launched:
    """Times are from `time.monotonic`."""

    taken: float  # when the step came
    fed: float  # when its activations came, if through the host
    wait_for_input: Callable[[], None] | None
    step: Step
    outcome: Pending | Callable[[], float]  # the last stage's results, or the rest of a send
    drafts: list[Callable[[], Outputs]]
    features: Floats | None = None


class StageLoop:
    def __init__(
        self,
        index: int,
        shard: Shard,
        engine: Outbox,
        source: Source | None,
        sink: Sink | None,
        features: Features | None = None,
    ) -> None:
        self._index = index
        self._shard = shard
        self._engine = engine
        self._source = source
        self._sink = sink
        self._features = features
        self._launched: SimpleQueue[Callable[[], Reply] | None] = SimpleQueue()
        self._last_done = 0.0

    def launch(self, steps: Inbox[Step]) -> None:
        """Returns only by raising, `Stopped` at best."""
        forwards: list[object] = [*self._shard.forwards]
        unfinished = [each for each in forwards if isinstance(each, Unfinished)]
        try:
            while True:
                while unfinished and steps.is_silent(_IDLE_MILLISECONDS):
                    if not unfinished[0].prepare_more():
                        del unfinished[0]
                step = steps.receive()
                if step.urgent:
                    self._engine.send(self._finish(self._launch(step)))
                    steps.spin()
                elif step.tables or step.passes:
                    self._launched.put(partial(self._finish, self._launch(step)))
                elif step.tower:
                    self._encode(step.tower)
                else:
                    self._engine.send(Reply(self._index, self._shard.backend.memory_bytes()))
        finally:
            self._launched.put(None)

    def reply(self) -> None:
        """Returns once `launch` has ended and the device has finished all that it began."""
        while finish := self._launched.get():
            self._engine.send(finish())

    def _encode(self, work: Slice) -> None:
        studio = self._features and self._features.source
        assert isinstance(studio, Studio)
        studio.drop(work)

        def answer(encoded: bool, taken: float = 0.0, done: float = 0.0) -> Reply:
            busy = max(done - max(taken, self._last_done), 0.0)
            return Reply(self._index, self._shard.backend.memory_bytes(), 0, busy, encoded=encoded)

        if studio.thread:
            slice_ = studio.thread.submit(studio.advance, work)
            slice_.add_done_callback(lambda _: self._launched.put(lambda: answer(slice_.result())))
        else:
            taken, encoded = time.monotonic(), studio.advance(work)
            self._launched.put(partial(answer, encoded, taken, time.monotonic()))

    def _launch(self, step: Step) -> _Launched:
        taken = fed = time.monotonic()
        shard = self._shard
        if not step.tables:
            nothing = Pending(lambda: Outputs(np.empty(0, np.int32), {}), None)
            return _Launched(taken, fed, None, step, nothing, self._draft(step))
        batch, features = None, None
        if self._features and "pictured" in step.tables:
            batch = self._features.fill(step, step.batch())
            features = batch.features
        # Where it can wait, the upload is made while the device drafts.
        frame = shard.backend.upload(batch or step.batch()) if shard.drafts_in_own_pages else None
        drafts = self._draft(step)
        frame = frame or shard.backend.upload(batch or step.batch())
        wait_for_input = None
        if self._source:
            wait_for_input = self._source.receive(frame)
            fed = time.monotonic()
        self._shard.run(frame)
        outcome = self._sink.send(frame) if self._sink else self._shard.results(frame)
        return _Launched(taken, fed, wait_for_input, step, outcome, drafts, features)

    def _draft(self, step: Step) -> list[Callable[[], Outputs]]:
        return [self._shard.draft(each.batch()) for each in step.passes]

    def _finish(self, launched: _Launched) -> Reply:
        fed = launched.fed
        if self._features and launched.features is not None:
            self._features.pass_on(launched.features)
        if launched.wait_for_input:
            launched.wait_for_input()
            fed = time.monotonic()
        if isinstance(launched.outcome, Pending):
            result, sending = _read_result(launched, launched.outcome), 0.0
        else:
            result, sending = None, launched.outcome()
        # The device takes steps one at a time, so time before the last one's end is not this one's.
        taken, fed = max(launched.taken, self._last_done), max(fed, self._last_done)
        self._last_done = time.monotonic() - sending
        memory = self._shard.backend.memory_bytes()
        return Reply(self._index, memory, 1, self._last_done - fed, fed - taken + sending, result)


def _read_result(launched: _Launched, pending: Pending) -> StepResult:
    outputs = pending.outputs()
    logprobs = {
        int(index): (float(row.chosen), row.top_tokens.tolist(), row.top_logprobs.tolist())
        for index, row in outputs.logprobs.items()
    }
    sums = []
    if pending.embeddings:
        rows = pending.embeddings()
        sums = [rows[start:stop].sum(axis=0).tobytes() for start, stop in launched.step.pooled]
    drafts = [read().tokens.tolist() for read in launched.drafts]
    return StepResult(outputs.tokens.tolist(), logprobs, sums, drafts)
