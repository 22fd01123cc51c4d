"""Sending a generation's reply, and stopping the generation when its client has gone."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline.gateway.dialects.base import Reply, encode
from shardline.gateway.generation.run import Generation
from shardline.gateway.http.errors import describe
from shardline.gateway.http.exchange import Exchange

# A silent stream gets a comment this often, or proxies and clients give up on a long prefill.
PING_SECONDS = 30.0
# A client that takes no byte for this long is dropped.
STALL_SECONDS = 600.0
# Writing more numbers than this takes milliseconds, which other streams must not wait for.
_INLINE_NUMBERS = 2048
_PING = {"type": "http.response.body", "body": b":\n\n", "more_body": True}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response):
    """Owns `generation` from the moment it is called."""

    def __init__(
        self, generation: Generation, reply: Reply, streamed: bool, exchange: Exchange
    ) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._streamed = streamed
        self._exchange = exchange
        self._writing = False
        self._written_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(None) as patience:
                watcher = asyncio.create_task(self._watch(receive, send, patience))
                try:
                    await (self._stream(send) if self._streamed else self._whole(send))
                finally:
                    watcher.cancel()
        except TimeoutError:
            self._exchange.interruption = "cancelled"
        finally:
            self._generation.cancel()

    async def _whole(self, send: Send) -> None:
        numbers = 0
        async with aclosing(self._generation.events()) as events:
            async for delta in events:
                numbers += delta.num_numbers
        body = await _written(lambda: encode(self._reply.whole()), numbers)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, body, more=False)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        reply = self._reply
        try:
            async with aclosing(self._generation.events()) as events:
                async for delta in events:
                    if chunk := await _written(partial(reply.chunk, delta), delta.num_numbers):
                        await self._write(send, chunk)
            ending = reply.closing()
        except Exception as error:  # The status has gone out, so the error must be an event.
            self._exchange.interruption = "error"
            self._generation.cancel()
            ending = reply.failure(describe(error))
        await self._write(send, ending, more=False)

    async def _write(self, send: Send, body: bytes, more: bool = True) -> None:
        """Waits while the client is behind. Its tokens then gather in the fleet's stream."""
        self._writing, self._written_at = True, time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": more})
        self._writing = False

    async def _watch(self, receive: Receive, send: Send, patience: asyncio.Timeout) -> None:
        """End `patience` once the client has left or has stopped reading."""
        while not (self._writing and time.monotonic() - self._written_at > STALL_SECONDS):
            with suppress(TimeoutError):
                async with asyncio.timeout(PING_SECONDS):
                    is_silent = time.monotonic() - self._written_at >= PING_SECONDS
                    if self._streamed and is_silent and not self._writing:
                        await send(_PING)
                    if (await receive())["type"] == "http.disconnect":
                        break
        patience.reschedule(0)


async def _written(write: Callable[[], bytes], numbers: int) -> bytes:
    return await asyncio.to_thread(write) if numbers > _INLINE_NUMBERS else write()
