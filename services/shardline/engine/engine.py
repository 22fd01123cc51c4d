"""An engine's process: it drives one replica's scheduler, for one epoch after another.

An epoch is `open`, `run` and `stop`, and keeps nothing of the one before but statistics.
"""

import gc
import os
import threading
import time
from contextlib import closing
from dataclasses import dataclass

import msgspec

from shardline.engine.grammar import Vocabulary
from shardline.engine.isolation.pool import Pool
from shardline.engine.masks import Grammars, matcher_pool
from shardline.engine.messages import Cancel, Mask, Report, Submit
from shardline.engine.pipeline import Pipeline, Stalled
from shardline.engine.plan import ReplicaPlan
from shardline.engine.request import Request, Update
from shardline.engine.scheduling.inputs import InputScheduler
from shardline.engine.scheduling.scheduler import Scheduler
from shardline.engine.statistics import Counters, Statistics
from shardline.kernels.cpu.threads import available_threads
from shardline.worker.channels import Channels, Inbox, Network, Stopped
from shardline.worker.wire import Reply, Step

_Message = Submit | Cancel | Mask | Reply
_TICK_MILLISECONDS = 100
_MASK_WAIT_SECONDS = 0.001
_LEAST_SPINNING_CORES = 4  # the engine and the stage take one each
# Between reports of the load alone. Reading one would take a core from a step of milliseconds.
_ENCODER_LOAD_SECONDS = 0.05
_WARMUP_PROMPT = 24
_WARMUP_TOKENS = 3


@dataclass(frozen=True)
class EpochSpec:
    plan: ReplicaPlan
    gateway: str
    stages: list[str]
    statistics: Statistics
    warmup_timeout: float
    step_timeout: float


class Engine:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocab = len(vocabulary.pieces)
        self._matchers = matcher_pool(vocabulary)
        self._channels: Channels | None = None
        self._running = threading.Lock()
        gc.freeze()  # or a full collection stalls a step now and then

    def pid(self) -> int:
        return os.getpid()

    def open(self, network: Network) -> str:
        self._channels = Channels(network)
        self._inbox: Inbox[_Message] = self._channels.inbox(_Message)
        return self._inbox.address

    def run(self, spec: EpochSpec) -> int | None:
        """Serve until stopped, or until a stage misses its deadline. Returns that stage."""
        with self._running:
            if self._channels is None:
                return None
            epoch = _Epoch(spec, self._channels, self._inbox, self._matchers, self._vocab)
            with closing(epoch):
                try:
                    epoch.warm_up()
                    if not spec.plan.encoder:
                        self._matchers.warm()
                    epoch.serve()
                except Stalled as stall:
                    return stall.stage
                except Stopped:
                    pass
        return None

    def stop(self) -> None:
        if channels := self._channels:
            channels.stop()
            with self._running:
                channels.close()
                self._channels = None


class _Epoch:
    def __init__(
        self,
        spec: EpochSpec,
        channels: Channels,
        inbox: Inbox[_Message],
        matchers: Pool,
        vocab: int,
    ) -> None:
        self._spec = spec
        self._inbox = inbox
        self._gateway = channels.outbox(spec.gateway)
        stages = [channels.outbox(address) for address in spec.stages]
        self._pipeline = Pipeline(stages, spec.statistics.stages, time.monotonic())
        self._grammars = Grammars(matchers, channels.outbox(inbox.address).send)
        self._vocab = vocab
        self._scheduler = _scheduler(spec.plan, Counters())  # the warm-up's own
        self._heartbeat = min(1.0, spec.step_timeout / 4)
        self._load_pause = _ENCODER_LOAD_SECONDS if spec.plan.encoder else 0.0
        self._spins = spec.plan.on_one_gpu and available_threads() >= _LEAST_SPINNING_CORES
        self._urgent = False  # whether the last step was
        self._asked: set[int] = set()  # for a mask, in this round
        self._blamed: set[int] = set()  # ended by their grammar, since the last report

    def close(self) -> None:
        self._grammars.close()

    def warm_up(self) -> None:
        """Run a real prefill and decode through every stage."""
        length = max(1, min(_WARMUP_PROMPT, self._spec.plan.limits.context - _WARMUP_TOKENS))
        request = Request([token % self._vocab for token in range(length)], _WARMUP_TOKENS)
        if self._spec.plan.encoder:
            request = Request(request.prompt, 0, pooling="mean")
        self._scheduler.add(0, request, [], time.monotonic())
        self._send_steps()
        while self._scheduler.steps_in_flight:
            self._receive(_TICK_MILLISECONDS)
            self._send_steps()
            self._pipeline.check(time.monotonic(), self._spec.warmup_timeout)

    def serve(self) -> None:
        statistics = self._spec.statistics
        scheduler = self._scheduler = _scheduler(self._spec.plan, statistics.counters)
        reported = float("-inf")
        while True:
            updates = self._take_updates()
            now = time.monotonic()
            self._pipeline.check(now, self._spec.step_timeout)
            if self._pipeline.idle_seconds(now) > self._heartbeat:
                self._pipeline.send(Step(), now)
            load = scheduler.load
            pause = self._heartbeat if load == statistics.load else self._load_pause
            if updates or now - reported >= pause:
                statistics.load, reported = load, now
                self._gateway.send(Report(updates, statistics))
            if self._urgent and scheduler.steps_in_flight:
                self._inbox.spin()
            self._receive(_TICK_MILLISECONDS)
            self._await_masks()
            self._send_steps()

    @property
    def _decoder(self) -> Scheduler:
        """For pictures and grammars, which an encoder never has."""
        assert isinstance(self._scheduler, Scheduler)
        return self._scheduler

    def _take_updates(self) -> dict[int, Update]:
        updates = self._scheduler.take_updates()
        for id, update in updates.items():
            if update.finish:
                update.blames_grammar = id in self._blamed
                self._grammars.drop(id)
            elif update.cached_tokens is not None:  # It has just been admitted.
                self._grammars.begin(id)
        self._blamed.clear()
        return updates

    def _receive(self, wait_milliseconds: int) -> None:
        scheduler = self._scheduler
        for message in self._inbox.drain(wait_milliseconds):
            match message:
                case Reply():
                    self._take_reply(message)
                case Submit(id, request, emitted, alone):
                    scheduler.add(id, request, emitted, time.monotonic(), alone)
                    if request.constraint and request.max_tokens:
                        self._grammars.add(id, request.constraint, emitted)
                case Cancel(id):
                    scheduler.cancel(id)
                    self._grammars.drop(id)
                case Mask():
                    self._take_mask(message)

    def _take_reply(self, reply: Reply) -> None:
        seconds = self._pipeline.take(reply, time.monotonic())
        if reply.encoded is not None:
            self._decoder.complete_slice(reply.encoded, seconds)
        if reply.result is None:
            return
        for id, tokens in self._scheduler.complete(reply.result, seconds):
            self._grammars.advance(id, *tokens, draft=self._decoder.draft_to_mask(id))
            self._asked.add(id)

    def _take_mask(self, mask: Mask) -> None:
        self._asked.discard(mask.id)
        if mask.blames_grammar:
            self._blamed.add(mask.id)
        if mask.error or mask.complete:
            self._decoder.end(mask.id, "error" if mask.error else "stop", mask.error)
        else:
            self._decoder.set_mask(mask.id, mask.bits, mask.ahead)

    def _await_masks(self) -> None:
        """While the device has other work, a moment's wait lets quick masks join the next step."""
        deadline = time.monotonic() + _MASK_WAIT_SECONDS
        while self._asked and self._scheduler.steps_in_flight and time.monotonic() < deadline:
            self._receive(1)
        self._asked.clear()

    def _send_steps(self) -> None:
        now = time.monotonic()
        while step := self._scheduler.schedule(now):
            self._urgent = self._spins and self._pipeline.is_idle and self._awaits_drafts(step)
            if self._urgent:
                step = msgspec.structs.replace(step, urgent=True)
            self._pipeline.send(step, now)

    def _awaits_drafts(self, step: Step) -> bool:
        return bool(step.tables) and self._decoder.awaits_drafts


def _scheduler(plan: ReplicaPlan, counters: Counters) -> Scheduler | InputScheduler:
    return InputScheduler(plan, counters) if plan.encoder else Scheduler(plan, counters)
