"""Compare Shardline on the CPU with a natively built llama-server, both over HTTP.

    python -m benchmarks.cpu MODEL.gguf --peer llama.cpp/build/bin/llama-server

The two servers run in turn, so that neither disturbs the other and a machine's slow minutes fall on
both. Figures are medians.
"""

import argparse
import asyncio
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from shardline.bench.cases import SUITES
from shardline.bench.load import run_cases
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.threads import available_threads
from shardline.model.checkpoint import Checkpoint
from tests.support.server import Program, Server, wait_for

FIGURES = ("decode, one stream", "prefill", "8 clients, total")
IDLE_SECONDS = 5


@contextmanager
def running_peer(peer: str, flags: list[str]) -> Iterator[str]:
    if "://" in peer:
        yield peer
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def ready() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success
        return False

    with Program(peer, *flags, "--port", port):
        wait_for(ready, "the peer")
        yield url


def measure(url: str) -> tuple[float, ...]:
    _, (one, eight) = asyncio.run(run_cases(url, None, lambda target: SUITES["cpu"]))
    return one.stream_tok_s, one.prefill_tok_s, eight.output_tok_s


def health_under_load(url: str) -> list[float]:
    """The milliseconds that /health takes, again and again, while 8 clients keep the stage busy."""
    waits = []
    with ThreadPoolExecutor(1) as pool, httpx.Client(trust_env=False) as client:
        load = pool.submit(asyncio.run, run_cases(url, None, lambda target: SUITES["cpu"][1:]))
        while not load.done():
            waits.append(client.get(f"{url}/health").elapsed.total_seconds() * 1000)
            time.sleep(0.02)
        load.result()
    return waits


def bandwidth(threads: int) -> float:
    """GB/s."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("cpu_bandwidth.c"), f"{folder}/bandwidth"
        subprocess.run(["cc", "-O2", "-pthread", source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(threads)]))


def bytes_per_token(model: Path) -> int:
    """Of a dense model: all weights, but for an embedding that is not also the head."""
    sizes = {name: info.data.size for name, info in Checkpoint.open(model).tensors.items()}
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


def footprint(server: Server) -> str:
    processes = [psutil.Process(server.process.pid), *server.descendants()]

    def seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    waits, before = health_under_load(server.url), seconds()
    time.sleep(IDLE_SECONDS)
    idle = (seconds() - before) / IDLE_SECONDS
    return (
        f"under load, /health takes {statistics.median(waits):.1f} ms, at most {max(waits):.0f}\n"
        f"the stage holds {max(each.memory_info().rss for each in processes) / 1e6:.0f} MB\n"
        f"idle, the server uses {idle:.1%} of a core"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", required=True, help="llama-server's path, or a running one's URL")
    parser.add_argument("--threads", type=int, default=available_threads())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    flags = ["-m", str(args.model.resolve()), "-t", str(args.threads), "-np", "8", "-c", "4096"]
    ours, theirs, limits = [], [], []
    for left in reversed(range(args.rounds)):
        with running_peer(args.peer, flags) as url:
            theirs.append(measure(url))
        limits.append(bandwidth(args.threads))
        with Server(*flags, "-dev", "none") as server:
            ours.append(measure(server.url))
            notes = "" if left else footprint(server)

    print(f"{args.model.name}, {args.threads} threads, {Library().name}; tokens/s")
    print(f"{'':20}{'Shardline':>10}{'peer':>10}{'ratio':>8}  ratio in each round")
    for i, figure in enumerate(FIGURES):
        a, b = (statistics.median(run[i] for run in runs) for runs in (ours, theirs))
        each = " ".join(f"{x[i] / y[i]:.2f}" for x, y in zip(ours, theirs, strict=True))
        print(f"{figure:20}{a:10.1f}{b:10.1f}{a / b:8.2f}  {each}")
    rate = statistics.median(run[0] for run in ours) * bytes_per_token(args.model) / 1e9
    limit = statistics.median(limits)
    print(f"decode reads {rate:.1f} GB/s: {rate / limit:.0%} of the {limit:.1f} GB/s measured")
    print(notes)


if __name__ == "__main__":
    main()
