"""A job at the fleet: its choices' updates, as one stream of events."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator

from shardline.fleet.errors import QueueFull, Unavailable
from shardline.fleet.fleet import Fleet
from shardline.fleet.stream import Stream
from shardline.gateway.generation.choice import Choice, Delta
from shardline.gateway.generation.errors import GenerationFailed
from shardline.gateway.generation.memory import Claim
from shardline.gateway.generation.prepare import Task
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.tokenizer import Tokenizer

# A job has this many choices at the fleet for each slot: enough to leave no slot idle, and few
# enough that other jobs get their turn.
_CHOICES_PER_SLOT = 2
_FIRST_WEIGHT = 1 << 18  # tokens, biases and grammar bytes to send in one turn of the event loop
_PIXEL_BYTES_PER_TOKEN = 64  # that take as long to send


class Generator:
    """Starts generations, and knows which of their choices are at the fleet."""

    def __init__(self, fleet: Fleet, tokenizer: Tokenizer, metrics: RequestMetrics) -> None:
        self.fleet = fleet
        self.metrics = metrics
        self.live: dict[Choice, int] = {}  # with their serial numbers, oldest first
        self.serials = itertools.count()
        self._tokenizer = tokenizer

    def start(self, tasks: list[Task], arrived_at: float, claim: Claim) -> "Generation":
        """Raises if the fleet is full. The caller must `cancel` the result, however it ends."""
        choices = [Choice(index, task, self._tokenizer) for index, task in enumerate(tasks)]
        return Generation(self, choices, arrived_at, claim)


class Generation:
    """The fleet takes as many of its choices at once as it has slots, and the rest in turns."""

    def __init__(
        self, generator: Generator, choices: list[Choice], arrived_at: float, claim: Claim
    ) -> None:
        self.choices = choices
        self._generator = generator
        self._arrived_at = arrived_at
        self._claim = claim
        self._unsent = deque(choices)
        self._streams: dict[Choice, Stream] = {}
        self._submit(self._first_count() if choices[1:] else 1)

    def cancel(self) -> None:
        self._unsent.clear()
        for choice in list(self._streams):
            self._release(choice)

    def events(self) -> AsyncGenerator[Delta]:
        """Ends when every choice has finished, or raises if one fails."""
        return self._follow(self.choices[0]) if len(self.choices) == 1 else self._merge()

    def _first_count(self) -> int:
        first = self.choices[: self._generator.fleet.max_running]
        weights = itertools.accumulate(map(_weight, first))
        return max(1, sum(weight <= _FIRST_WEIGHT for weight in weights))

    def _submit(self, count: int, follow_up: bool = False) -> list[Choice]:
        """The next choices, all or none."""
        generator, choices = self._generator, list(itertools.islice(self._unsent, count))
        streams = generator.fleet.submit([each.first_request for each in choices], follow_up)
        for choice, stream in zip(choices, streams, strict=True):
            self._unsent.popleft()
            self._attach(choice, stream)
            choice.submitted_at = time.monotonic()
            generator.live[choice] = next(generator.serials)
        return choices

    def _attach(self, choice: Choice, stream: Stream) -> None:
        self._streams[choice], stream.meter = stream, self._claim.add

    def _release(self, choice: Choice) -> None:
        self._streams.pop(choice).cancel()
        del self._generator.live[choice]

    async def _follow(self, choice: Choice) -> AsyncGenerator[Delta]:
        while not choice.finish:
            stream, previous, size = self._streams[choice], choice.last_at, choice.size
            delta = choice.advance(await anext(stream))
            self._claim.grow(choice.size - size)
            if choice.finish:
                self._release(choice)
            elif choice.is_over_budget:
                stream.cancel()
                [rest] = self._generator.fleet.submit([choice.end_thought()], follow_up=True)
                self._attach(choice, rest)
            if delta is not None:
                self._measure(delta, previous)
                yield delta
            if choice.error is not None and not choice.finish:
                raise self._failure(choice, choice.error)

    def _failure(self, choice: Choice, error: str) -> Exception:
        if choice.blames_grammar:
            return RequestError(choice.grammar_field, error)
        # If the whole server is down or draining, another one may yet answer.
        is_ready = self._generator.fleet.state == "ready"
        return GenerationFailed(error) if is_ready else Unavailable(error)

    def _measure(self, delta: Delta, previous_at: float) -> None:
        choice, metrics = delta.choice, self._generator.metrics
        if not delta.is_first:
            metrics.next_tokens(len(delta.tokens), choice.last_at - previous_at)
        elif delta.tokens:
            metrics.first_token(choice.first_at - self._arrived_at, choice.queue_seconds)

    async def _merge(self) -> AsyncGenerator[Delta]:
        most = _CHOICES_PER_SLOT * self._generator.fleet.max_running
        # Bounded, so that a slow reader's tokens wait in the streams, where they are merged.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(min(most, len(self.choices)))

        async def forward(choice: Choice) -> None:
            """Holds one place at the fleet, and hands it from choice to choice."""
            try:
                while True:
                    async for delta in self._follow(choice):
                        await queue.put(delta)
                    if not self._unsent:
                        return
                    [choice] = self._submit(1, follow_up=True)
                    await asyncio.sleep(0)
            except Exception as error:
                await queue.put(error)

        async def take_places() -> None:
            while self._unsent and len(tasks) <= most:  # One task is this one.
                try:
                    tasks.append(asyncio.create_task(forward(*self._submit(1))))
                    await asyncio.sleep(0)
                except (QueueFull, Unavailable):
                    await asyncio.sleep(QueueFull.retry_after)

        tasks = [asyncio.create_task(forward(choice)) for choice in self._streams]
        tasks.append(asyncio.create_task(take_places()))
        try:
            unfinished = len(self.choices)
            while unfinished:
                event = await queue.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finish is not None
                yield event
        finally:
            for task in tasks:
                task.cancel()


def _weight(choice: Choice) -> int:
    request = choice.request
    grammar = request.constraint.grammar if request.constraint else ""
    pixels = sum(len(each.pixels) for each in request.pictures) // _PIXEL_BYTES_PER_TOKEN
    return pixels + len(request.prompt) + len(request.sampling.logit_bias) + len(grammar)
