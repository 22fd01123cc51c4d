"""Runs the server to be measured in a process of its own, so that the load does not slow it."""

import asyncio
import multiprocessing
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

import aiohttp

from shardline.bench.errors import BenchError

HOST = "127.0.0.1"
_POLL_SECONDS = 0.25


@contextmanager
def running(serve: Callable[[str, int], None]) -> Iterator[str]:
    """Call `serve(host, port)` in a new process, and give its URL once it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(HOST, port))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server ends too
    process.start()
    try:
        url = f"http://{HOST}:{port}"
        asyncio.run(_until_ready(url, process))
        yield url
    finally:
        process.terminate()
        process.join()


async def _until_ready(url: str, process: BaseProcess) -> None:
    async with aiohttp.ClientSession() as session:
        while process.is_alive():
            with suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{url}/health") as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(_POLL_SECONDS)
    raise BenchError("The server did not start.")
