"""Measure the gateway's peak memory under the costliest requests, one kind at a time and together.

    python -m benchmarks.gateway_memory

The model is tiny and random. It has a token for each byte, so a text has as many as it can.
"""

import asyncio
import json
import resource
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from gguf import TokenType
from PIL import ExifTags, Image

from shardline.gateway.pictures.geometry import Proportional
from tests.api.fuzz_inputs import deep_schema
from tests.api.harness import peak_memory, post_head, write_chat_model
from tests.pictures.drawings import noise, part, saved, user
from tests.support import synth_gguf
from tests.support.models import write_model
from tests.support.server import Server
from tests.support.stacks import write_tower
from tests.support.templates import MAY_THINK

LONG = (16 << 20) - 1000  # characters that fit a body
STALL_SECONDS = 10


def post(path: str, **body: object) -> bytes:
    data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    return post_head(path, len(data), b"Connection: close\r\n") + data


def kinds() -> dict[str, tuple[bytes, int, bool]]:
    """Each kind's request, how many clients send it, and whether they read the reply."""
    spaces = post("/tokenize", content=" " * LONG)
    emoji = [{"role": "user", "content": "😀" + " " * LONG}]
    scores = {"prompt": "x", "n": 16, "logprobs": 512, "max_tokens": 512, "ignore_eos": True}
    scores = post("/v1/completions", **scores)
    stops = [f"{i:03}" + "x" * 1021 for i in range(256)]
    objects = {"x": [{"a": i} for i in range(260_000)], "y": list(range(1_500_000))}
    objects = post("/apply-template", messages=[{"role": "user"}], chat_template_kwargs=objects)
    return {
        "/tokenize of 16 million spaces": (spaces, 1, True),
        "16 of those, unread": (spaces, 16, False),
        "16 chats of 16 MiB with an emoji": (
            post("/v1/chat/completions", messages=emoji),
            16,
            True,
        ),
        "16 bodies of 2 million values": (objects, 16, True),
        "n: 16, logprobs: 512, max_tokens: 512": (scores, 1, True),
        "32 with 256 stop strings of 1,024": (
            post("/completion", prompt="x", stop=stops, n_predict=9),
            32,
            True,
        ),
        "100 uploads that stall at 15 MiB": (spaces[: 15 << 20], 100, False),
        "5,000 heads that stall at 63 KiB": (b"GET / HTTP/1.1\r\nX: " + b"x" * 64512, 5000, False),
        "4 schemas that overflow the stack": (
            post("/completion", prompt="x", json_schema=deep_schema(990)),
            4,
            True,
        ),
        "4 grammars that pass their memory": (
            post("/completion", prompt="x", grammar="root ::= " + '"a"? ' * 50_000),
            4,
            True,
        ),
    }


def picture_kinds() -> dict[str, list[tuple[bytes, int, bool]]]:
    """A damaged picture follows each, so that it is decoded and kept, and the tower stays idle."""
    damaged = part(saved(noise(64, 64))[:-999])

    def chats(count: int, mode: str, side: int, kind: str, **options: object) -> list[bytes]:
        files = (saved(Image.new(mode, (side, side), i), kind, **options) for i in range(count))
        return [post("/v1/chat/completions", messages=[user(part(x), damaged)]) for x in files]

    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    loads = {
        "24 PNGs of 4 megapixels": chats(24, "RGBA", 2048, "PNG"),
        "2 PNGs of 64 megapixels, transparent and turned": chats(
            2, "RGBA", 8192, "PNG", exif=turned
        ),
        "2 such progressive JPEGs in CMYK": chats(
            2, "CMYK", 8192, "JPEG", progressive=True, exif=turned
        ),
        "2 such WebPs": chats(
            2, "RGBA", 8192, "WEBP", lossless=True, exact=True, method=0, exif=turned
        ),
    }
    return {name: [(request, 1, True) for request in each] for name, each in loads.items()}


def write_seeing_model(folder: Path) -> list[object]:
    """Returns its flags. Its pictures have the sizes of Qwen3-VL's."""
    words = synth_gguf.vocabulary(512) | {"qwen3vl.context_length": 8192}
    words["tokenizer.ggml.tokens"][-4:-2] = Proportional.frame
    words["tokenizer.ggml.token_type"][-4:-2] = [int(TokenType.CONTROL)] * 2
    model = write_model(folder / "seeing.gguf", "qwen3vl", layers=2, metadata=words)
    tower = write_tower(folder / "mmproj.gguf", "qwen35", patch=16, output=256)
    return ["-m", model, "--mmproj", tower]


async def send(port: int, request: bytes, reads: bool) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    status = "no reply"
    with suppress(ConnectionError, TimeoutError):
        for start in range(0, len(request), 1 << 20):
            writer.write(request[start : start + (1 << 20)])
            await writer.drain()
        line = await asyncio.wait_for(reader.readline(), None if reads else STALL_SECONDS)
        status = line[9:12].decode() or status
        while reads and await reader.read(1 << 20):
            pass
        await asyncio.sleep(0 if reads else STALL_SECONDS)
    writer.transport.abort()
    return status


def grammar_bytes(gateway: psutil.Process) -> int:
    """Of the gateway's grammar processes, with shared pages counted once."""
    total = 0
    for child in gateway.children():
        with suppress(psutil.NoSuchProcess):
            if child.cmdline()[-1:] == ["shardline.gateway.text.compiler"]:
                total = sum(each.memory_full_info().pss for each in [child, *child.children()])
    return total


async def measure(server: Server, name: str, loads: list[tuple[bytes, int, bool]]) -> None:
    gateway, grammars, slowest = psutil.Process(server.process.pid), 0, 0.0
    peak_memory(gateway.pid, reset=True)
    sends = [send(server.port, data, reads) for data, count, reads in loads for _ in range(count)]

    def watch() -> None:
        nonlocal grammars, slowest
        while not statuses.done():
            start = time.monotonic()
            server.client.get("/livez").raise_for_status()
            slowest = max(slowest, time.monotonic() - start)
            grammars = max(grammars, grammar_bytes(gateway))
            time.sleep(0.02)

    statuses = asyncio.gather(*sends)
    await asyncio.to_thread(watch)
    print(
        f"{name}: gateway {peak_memory(gateway.pid) >> 20} MiB, grammars {grammars >> 20} MiB, "
        f"slowest /livez {1e3 * slowest:.0f} ms, {dict(Counter(statuses.result()))}",
        flush=True,
    )


def main() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loads = kinds()
    with tempfile.TemporaryDirectory() as folder:
        model = write_chat_model(Path(folder, "chat.gguf"), MAY_THINK)
        with Server("-m", model, "-dev", "none", "-t", "1", "-np", "16", echo=False) as server:
            print(f"At rest: {psutil.Process(server.process.pid).memory_info().rss >> 20} MiB")
            for name, load in loads.items():
                asyncio.run(measure(server, name, [load]))
            asyncio.run(measure(server, "All at once", list(loads.values())))
        with Server(*write_seeing_model(Path(folder)), "-dev", "none", echo=False) as server:
            for name, requests in picture_kinds().items():
                asyncio.run(measure(server, name, requests))


if __name__ == "__main__":
    main()
