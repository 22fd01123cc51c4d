"""Continuous batching: each step's token budget goes to decodes first, and then to prompts."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import count
from typing import Literal

import numpy as np

from shardline.engine.plan import ReplicaPlan
from shardline.engine.request import NOT_FINITE, Request, TokenLogprobs, Update
from shardline.engine.scheduling.builder import StepBuilder, Verification
from shardline.engine.scheduling.cache import Cache
from shardline.engine.scheduling.gallery import Gallery
from shardline.engine.scheduling.lead import Lead
from shardline.engine.scheduling.prompts import Chunk, Prompts, chunk_size
from shardline.engine.scheduling.sequence import Sequence
from shardline.engine.scheduling.speculator import Speculator
from shardline.engine.statistics import Counters, Load
from shardline.kernels.batch import NO_TOKEN, PAGE_TOKENS
from shardline.worker.wire import Step, StepResult

Finish = Literal["stop", "length", "error"]

_NO_TOKEN_ERROR = "The model's logits were not finite, or the request allowed no token."
_MOST_ROWS_BYTES = 256 << 20  # of a vector for every token, which travel as one message


class Scheduler:
    """The caller sends on steps until `schedule` gives none, and returns results in that order."""

    def __init__(self, plan: ReplicaPlan, counters: Counters) -> None:
        self._limits = plan.limits
        self._num_stages = len(plan.stages)
        self._usual_rows = plan.usual_step_tokens
        self._counters = counters
        self._cache = Cache(plan, counters)
        self._pool = self._cache.pool
        self._numbers = count()
        self._sequences: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: list[Sequence] = []  # in the order of admission
        self._prompts = Prompts(plan, self._cache, self._waiting)
        self._speculator = Speculator(plan, self._pool, counters)
        self._lead = Lead(plan)
        self._recurrent = plan.recurrent
        self._gallery = plan.projector and Gallery(plan.projector)
        self._settling: list[Sequence] = []  # ended, but with rows to replay before a snapshot
        self._unpublished: list[Chunk] = []  # of the last step
        self._alone: Sequence | None = None
        self._in_flight: deque[StepBuilder] = deque()
        self._updates: dict[int, Update] = {}

    @property
    def load(self) -> Load:
        pool = self._pool
        return Load(
            len(self._running),
            len(self._waiting),
            kv_tokens=pool.held * PAGE_TOKENS,
            device_pages=pool.device.size - pool.device.unused - pool.held,
            host_pages=pool.host.size - pool.host.unused,
            snapshots=pool.num_snapshots,
        )

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def awaits_drafts(self) -> bool:
        """Whether the last step verifies some. A single stage is then sent none behind it."""
        return bool(self._in_flight and self._in_flight[-1].verifications)

    def add(
        self, id: int, request: Request, emitted: list[int], now: float, alone: bool = False
    ) -> None:
        """A sequence that runs `alone` has every step to itself until its next token."""
        if refusal := self._refusal(request):
            self._updates[id] = Update(finish="error", error=refusal)
            return
        album = self._gallery.album(request) if self._gallery and request.pictures else None
        number, context = next(self._numbers), self._limits.context
        sequence = Sequence(id, number, request, emitted, context, now, album)
        self._sequences[id] = self._waiting[id] = sequence
        if alone:
            self._alone = sequence

    def cancel(self, id: int) -> None:
        if sequence := self._sequences.get(id):
            self._remove(sequence)
        self._updates.pop(id, None)

    def set_mask(self, id: int, mask: bytes, ahead: Iterable[bytes] = ()) -> None:
        """A constrained sequence waits for this at its start and after each token."""
        if sequence := self._sequences.get(id):
            sequence.mask = mask
            # A pre-emption drops the draft that these were for.
            sequence.masks_ahead = list(ahead)[: len(sequence.draft)]

    def draft_to_mask(self, id: int) -> list[int]:
        """For a sequence that waits for a mask: tokens after each of which it could use one."""
        return self._speculator.draft_to_mask(self._sequences[id], len(self._running))

    def end(self, id: int, finish: Finish, error: str | None = None) -> None:
        if sequence := self._sequences.get(id):
            update = self._update(sequence)
            update.finish, update.error = finish, error
            self._remove(sequence, sound=error not in (_NO_TOKEN_ERROR, NOT_FINITE))

    def take_updates(self) -> dict[int, Update]:
        updates, self._updates = self._updates, {}
        return updates

    def schedule(self, now: float) -> Step | None:
        """The tower's slices come between steps, and `complete_slice` takes their answers."""
        for sequence, _ in self._unpublished:  # only now, so that their step did not wait for it
            self._cache.publish(sequence)
        self._unpublished = []
        step = self._schedule_model(now)
        if step is None and self._gallery:
            running = [each for each in self._running if self._alone in (None, each)]
            if work := self._gallery.next_slice(running):
                return Step(tower=work)
        return step

    def complete_slice(self, finished: bool, seconds: float) -> None:
        assert self._gallery
        self._gallery.take(finished)
        self._counters.pictures += finished
        self._counters.prompt_seconds += seconds

    def complete(self, result: StepResult, seconds: float) -> list[tuple[int, list[int]]]:
        """Take the result of the oldest step in flight, which added so long to the busy time.

        Returns the id and the new tokens of each sequence that now waits for a mask.
        """
        builder = self._in_flight.popleft()
        self._count(builder, seconds)
        self._lead.learn(builder, seconds)
        for sequence, turn, outputs in builder.scores:
            if sequence.turn == turn:
                self._take_scores(sequence, result, outputs)
        for (sequence, turn), data in zip(builder.sums, result.sums, strict=True):
            if sequence.turn == turn:
                self._take_sum(sequence, data)
        news = [(each, 0) for each in self._speculator.take(builder, result, seconds)]
        for sequence, turn, output in builder.samples:
            if sequence.turn == turn:
                self._take_sample(sequence, result, output, result.tokens[output])
                if sequence.constrained:
                    news.append((sequence, 1))
        for each in builder.verifications:
            if each.sequence.turn == each.turn:
                news.append((each.sequence, self._take_verified(each, result)))
        unmasked = []
        for sequence, new in news:
            if sequence.constrained and sequence.id in self._sequences:
                sequence.mask = None
                unmasked.append(
                    (sequence.id, sequence.tokens[len(sequence.tokens) - new :].tolist())
                )
        for sequence, turn in builder.endings:
            if sequence.turn == turn:
                self._end_prompt(sequence)
        return unmasked

    # Building a step

    def _refusal(self, request: Request) -> str | None:
        if request.pictures and not self._gallery:
            return "The model has no projector for pictures."
        if request.pictures and request.score_prompt:
            return "A prompt with pictures cannot be scored."
        return "Only an encoder's head gives a rank." if request.pooling == "rank" else None

    def _schedule_model(self, now: float) -> Step | None:
        crowded = bool(self._waiting) or self._pool.free < len(self._running)
        if not self._lead.allows(self._in_flight, self._running, crowded):
            return None
        if self._in_flight and self._speculator.waits(self._in_flight[-1], self._running):
            return None
        builder = StepBuilder()
        builder.after_idling = not self._in_flight
        settling, self._settling = self._settling, []
        for sequence in settling:
            builder.add_settling(sequence)
        if settling:  # no prompt yet, as it may be the next turn
            chunks = []
            if not self._alone:
                self._add_decodes(builder)
        elif self._alone:
            chunks = self._choose_alone(self._alone, now)
        else:
            prefilling = self._add_decodes(builder)
            chunks = self._choose_chunks(builder, prefilling, now)
        for sequence, rows in sorted(chunks, key=lambda chunk: chunk[1] > 1):
            builder.add_chunk(sequence, rows)
        if builder.decode_rows or chunks:
            self._pool.clear_ahead()
            step = builder.finish(*self._pool.moves.take())
        elif builder.passes:
            step = Step(passes=builder.passes)
        else:
            return None
        for sequence in settling:
            self._cache.release(sequence)
        self._unpublished = chunks
        self._in_flight.append(builder)
        return step

    def _add_decodes(self, builder: StepBuilder) -> list[Sequence]:
        """Returns the running sequences that have prompt tokens left."""
        looks_ahead = self._num_stages == 1
        room = len(self._running)
        if not looks_ahead:  # without a cap, decodes clump into one step and other stages idle
            decoding = sum(each.scheduled >= each.prefill_end for each in self._running)
            room = -(-decoding // self._num_stages)
        prefilling, decodes = [], []
        for sequence in self._running:  # `_grow` may shorten it, but only past this sequence
            position = sequence.scheduled
            if position < sequence.prefill_end:
                prefilling.append(sequence)
            elif (
                room
                and not sequence.verifying
                and (position < len(sequence.tokens) or (looks_ahead and sequence.looks_ahead))
                and position + 1 < sequence.final_length
                and sequence.mask is not None
                and (position < len(sequence.pages) * PAGE_TOKENS or self._grow(sequence))
            ):
                decodes.append(sequence)
                room -= 1
        self._speculator.add(builder, decodes, crowded=bool(self._waiting))
        return prefilling

    def _grow(self, sequence: Sequence) -> bool:
        """Add a page at the cost of younger sequences. So the oldest always gets to its end."""
        while not self._pool.free:
            if self._running[-1] is sequence:
                return False
            self._preempt_youngest()
        sequence.pages.extend(self._pool.take(1))
        return True

    def _preempt_youngest(self) -> None:
        sequence = self._running.pop()
        self._cache.release(sequence, goes_on=True)
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)
        self._counters.preemptions += 1

    def _choose_chunks(
        self, builder: StepBuilder, prefilling: list[Sequence], now: float
    ) -> list[Chunk]:
        if not prefilling and not self._waiting:
            return []
        decoding = any(
            each.prefill_end <= each.scheduled < each.final_length - 1 for each in self._running
        )
        return self._prompts.choose(
            builder,
            prefilling,
            self._in_flight[-1] if self._in_flight else None,
            decoding or builder.decode_rows > 0,
            # A spare page for each running sequence keeps it from being pre-empted right away.
            lambda sequence: self._admit(sequence, len(self._running), now),
        )

    def _admit(self, sequence: Sequence, reserve: int, now: float) -> bool:
        if not self._cache.admit(sequence, reserve):
            return False
        del self._waiting[sequence.id]
        self._running.append(sequence)
        if sequence.arrived is not None:
            update = self._update(sequence)
            update.cached_tokens = min(sequence.scheduled, len(sequence.request.prompt))
            update.queue_seconds = now - sequence.arrived
            sequence.arrived = None
        return True

    def _choose_alone(self, sequence: Sequence, now: float) -> list[Chunk]:
        while not sequence.running and not self._admit(sequence, 0, now):
            self._preempt_youngest()
        rows = chunk_size(
            sequence, self._usual_rows, self._limits.outputs, self._limits.step_tokens
        )
        return [(sequence, rows)] if rows else []

    # Taking a result

    def _take_verified(self, verification: Verification, result: StepResult) -> int:
        """Returns the number of new tokens."""
        sequence, first = verification.sequence, verification.output
        tokens = self._speculator.judge(verification, result)
        update = self._update(sequence)
        update.drafted += len(verification.draft)
        update.accepted += len(tokens) - 1
        update.imposed = self._speculator.imposes
        for place, token in enumerate(tokens):
            self._take_sample(sequence, result, first + place, token)
            if sequence.id not in self._sequences:
                break
            if place + 1 < len(tokens):
                sequence.scheduled += 1
                sequence.replay += self._recurrent
        return len(tokens)

    def _take_sample(self, sequence: Sequence, result: StepResult, output: int, token: int) -> None:
        if token == NO_TOKEN:
            self.end(sequence.id, "error", _NO_TOKEN_ERROR)
            return
        sequence.tokens.append(token)
        update = self._update(sequence)
        update.tokens.append(token)
        if sequence.num_logprobs >= 0:
            update.logprobs.append(TokenLogprobs(*result.logprobs[output]))
        if sequence.scoring:
            update.prompt_logprobs, sequence.scores, sequence.scoring = sequence.scores, [], False
        if sequence is self._alone:
            self._alone = None
        self._counters.generated_tokens += 1
        if token in sequence.stop_tokens:
            self.end(sequence.id, "stop")
        elif len(sequence.tokens) == sequence.final_length:
            self.end(sequence.id, "length")

    def _take_scores(self, sequence: Sequence, result: StepResult, outputs: range) -> None:
        if NO_TOKEN in result.tokens[outputs.start : outputs.stop]:
            self.end(sequence.id, "error", _NO_TOKEN_ERROR)
        else:
            sequence.scores += [TokenLogprobs(*result.logprobs[output]) for output in outputs]

    def _take_sum(self, sequence: Sequence, data: bytes) -> None:
        sequence.pooled.append(data)
        if len(sequence.pooled) * len(data) > _MOST_ROWS_BYTES:
            limit = f"{_MOST_ROWS_BYTES >> 20} MiB"
            self.end(sequence.id, "error", f"The input's vectors pass {limit}. Pool them.")

    def _end_prompt(self, sequence: Sequence) -> None:
        update = self._update(sequence)
        update.prompt_logprobs = sequence.scores
        if sequence.pooled:
            sums = np.frombuffer(b"".join(sequence.pooled), np.float32)
            if not np.isfinite(sums).all():
                self.end(sequence.id, "error", NOT_FINITE)
                return
            if sequence.request.pooling == "mean":
                total = sums.reshape(len(sequence.pooled), -1).sum(0, np.float64)
                sums = (total / len(sequence.tokens)).astype(np.float32)
            update.embedding = sums.tobytes()
        self.end(sequence.id, "length")

    def _count(self, builder: StepBuilder, seconds: float) -> None:
        counters = self._counters
        counters.steps += builder.num_sequences > 0
        counters.step_sequences += builder.num_sequences
        counters.prompt_tokens += builder.prompt_rows
        prompt_share = builder.prompt_rows / max(builder.prompt_rows + builder.decode_rows, 1)
        counters.prompt_seconds += seconds * prompt_share
        counters.decode_seconds += seconds * (1 - prompt_share)

    def _update(self, sequence: Sequence) -> Update:
        update = self._updates.get(sequence.id)
        if update is None:
            update = self._updates[sequence.id] = Update()
        return update

    def _remove(self, sequence: Sequence, sound: bool = True) -> None:
        del self._sequences[sequence.id]
        if sequence is self._alone:
            self._alone = None
        if sequence.running:
            self._running.remove(sequence)
            if sound and sequence.replay:
                sequence.turn += 1
                self._settling.append(sequence)
            else:
                self._cache.release(sequence, sound)
            counters = self._counters
            counters.longest_sequence = max(counters.longest_sequence, len(sequence.tokens))
        else:
            del self._waiting[sequence.id]
