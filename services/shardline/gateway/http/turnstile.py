"""Keeps a burst of new requests from holding up probes and running streams."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

_AT_ONCE = 2


class Turnstile:
    """Lets only a few POSTs begin in each turn of the event loop.

    Each costs the loop about a millisecond, and all else waits for the turn to end.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._places = asyncio.Semaphore(_AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await self._places.acquire()
            asyncio.get_running_loop().call_soon(self._places.release)
        await self._app(scope, receive, send)
