"""A job at the fleet: its choices' updates, as one stream of events."""

import asyncio
import itertools
from collections.abc import AsyncGenerator

from shardline.fleet.errors import Unavailable
from shardline.fleet.fleet import Fleet
from shardline.fleet.stream import Stream
from shardline.gateway.generation.choice import Choice, Delta
from shardline.gateway.generation.errors import GenerationFailed
from shardline.gateway.generation.prepare import Task
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.text.tokenizer import Tokenizer


class Generator:
    """Starts generations, and knows which of their choices are not yet done."""

    def __init__(self, fleet: Fleet, tokenizer: Tokenizer, metrics: RequestMetrics) -> None:
        self.fleet = fleet
        self.metrics = metrics
        self.live: dict[Choice, int] = {}  # with their serial numbers, oldest first
        self._tokenizer = tokenizer
        self._serials = itertools.count()

    def start(self, tasks: list[Task], arrived_at: float) -> "Generation":
        """Submit all tasks or none. The caller must `cancel` the result, however it ends."""
        choices = [Choice(index, task, self._tokenizer) for index, task in enumerate(tasks)]
        requests = [each.end_thought() if each.is_over_budget else each.request for each in choices]
        streams = self.fleet.submit(requests)
        self.live.update(zip(choices, self._serials, strict=False))
        return Generation(self, choices, streams, arrived_at)


class Generation:
    def __init__(
        self, generator: Generator, choices: list[Choice], streams: list[Stream], arrived_at: float
    ) -> None:
        self.choices = choices
        self._generator = generator
        self._streams = streams
        self._arrived_at = arrived_at

    def cancel(self) -> None:
        for choice in self.choices:
            self._release(choice)

    def _release(self, choice: Choice) -> None:
        self._streams[choice.index].cancel()
        self._generator.live.pop(choice, None)

    def events(self) -> AsyncGenerator[Delta]:
        """Ends when every choice has finished, or raises if one fails."""
        return self._follow(self.choices[0]) if len(self.choices) == 1 else self._merge()

    async def _follow(self, choice: Choice) -> AsyncGenerator[Delta]:
        while not choice.finish:
            stream = self._streams[choice.index]
            previous = choice.last_at
            delta = choice.advance(await anext(stream))
            if choice.finish:
                self._release(choice)
            elif choice.is_over_budget:
                stream.cancel()
                rest = [choice.end_thought()]
                [self._streams[choice.index]] = self._generator.fleet.submit(rest, follow_up=True)
            if delta is not None:
                self._measure(delta, previous)
                yield delta
            if choice.error is not None and not choice.finish:
                # If the whole server is down or draining, another one may yet answer.
                is_ready = self._generator.fleet.state == "ready"
                raise (GenerationFailed if is_ready else Unavailable)(choice.error)

    def _measure(self, delta: Delta, previous_at: float) -> None:
        choice, metrics = delta.choice, self._generator.metrics
        if not delta.is_first:
            metrics.next_tokens(len(delta.tokens), choice.last_at - previous_at)
        elif delta.tokens:
            metrics.first_token(choice.first_at - self._arrived_at, choice.queue_seconds)

    async def _merge(self) -> AsyncGenerator[Delta]:
        # Bounded, so that a slow reader's tokens wait in the streams, where they are merged.
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self.choices))

        async def forward(choice: Choice) -> None:
            try:
                async for delta in self._follow(choice):
                    await queue.put(delta)
            except Exception as error:
                await queue.put(error)

        forwarders = [asyncio.create_task(forward(choice)) for choice in self.choices]
        try:
            unfinished = len(forwarders)
            while unfinished:
                event = await queue.get()
                if isinstance(event, Exception):
                    raise event
                unfinished -= event.finish is not None
                yield event
        finally:
            for forwarder in forwarders:
                forwarder.cancel()
