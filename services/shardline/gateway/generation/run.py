"""A job at the fleet: its choices' updates, as one stream of events."""

import asyncio
from collections.abc import AsyncGenerator

from shardline.gateway.fleet.fleet import Fleet
from shardline.gateway.generation.choice import Choice, Delta
from shardline.gateway.generation.errors import GenerationFailed
from shardline.gateway.generation.prepare import Task
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.text.tokenizer import Tokenizer


class Generation:
    """Submits all tasks or none. Whoever makes one must `cancel` it, however it ends."""

    def __init__(
        self,
        tasks: list[Task],
        fleet: Fleet,
        tokenizer: Tokenizer,
        metrics: RequestMetrics,
        arrived_at: float,
    ) -> None:
        self._fleet = fleet
        self._metrics = metrics
        self._arrived_at = arrived_at
        self.choices = [Choice(index, task, tokenizer) for index, task in enumerate(tasks)]
        self._streams = fleet.submit(
            [
                choice.end_thought() if choice.is_over_budget else choice.request
                for choice in self.choices
            ]
        )

    def cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    def events(self) -> AsyncGenerator[Delta]:
        """Ends when every choice has finished, or raises if one fails."""
        return self._follow(self.choices[0]) if len(self.choices) == 1 else self._merge()

    async def _follow(self, choice: Choice) -> AsyncGenerator[Delta]:
        while not choice.finish:
            stream = self._streams[choice.index]
            previous = choice.last_at
            delta = choice.advance(await anext(stream))
            if choice.finish:
                stream.cancel()
            elif choice.is_over_budget:
                stream.cancel()
                rest = [choice.end_thought()]
                [self._streams[choice.index]] = self._fleet.submit(rest, follow_up=True)
            if delta is not None:
                self._measure(delta, previous)
                yield delta
            if choice.error is not None and not choice.finish:
                raise GenerationFailed(choice.error)

    def _measure(self, delta: Delta, previous_at: float) -> None:
        choice = delta.choice
        if not delta.is_first:
            self._metrics.next_tokens(len(delta.tokens), choice.last_at - previous_at)
        elif delta.tokens:
            self._metrics.first_token(choice.first_at - self._arrived_at, choice.queue_seconds)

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
