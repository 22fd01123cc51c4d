"""Writing a reply of any size, without holding the event loop or more than a slice of it."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import Executor

from starlette.types import Send

from shardline.gateway.dialects.gaps import Gaps

_SLICE_BYTES = 64 << 10


class Output:
    """Each write waits while the client is behind."""

    def __init__(self, send: Send, gaps: Gaps, writer: Executor) -> None:
        self.is_writing = False
        self.written_at = time.monotonic()
        self._send = send
        self._gaps = gaps
        self._writer = writer

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def json(self, encoded: bytes) -> None:
        """A whole reply. One with gaps goes out in chunks, since its length is not known."""
        length = [] if self._gaps else [(b"content-length", b"%d" % len(encoded))]
        await self.start([(b"content-type", b"application/json"), *length])
        await self.write(encoded, more=False)

    async def write(self, encoded: bytes, more: bool = True) -> None:
        self.is_writing = True
        if self._gaps:
            parts, loop = self._gaps.fill(encoded), asyncio.get_running_loop()
            while joined := await loop.run_in_executor(self._writer, _join_some, parts):
                await self._put(joined, more=True)
            encoded = b""
        await self._put(encoded, more)
        self.is_writing = False

    async def _put(self, data: bytes, more: bool) -> None:
        for start in range(0, len(data) or 1, _SLICE_BYTES):
            self.written_at, end = time.monotonic(), start + _SLICE_BYTES
            is_open = more or end < len(data)
            await self._send(
                {"type": "http.response.body", "body": data[start:end], "more_body": is_open}
            )


def _join_some(parts: Iterator[bytes]) -> bytes:
    joined = bytearray()
    for part in parts:
        joined += part
        if len(joined) >= _SLICE_BYTES:
            break
    return bytes(joined)
