"""Compare Shardline on the CPU with a natively built llama-server, both over HTTP.

    python -m benchmarks.cpu MODEL.gguf --peer llama.cpp/build/bin/llama-server

The two servers take turns, so that a machine's slow minutes fall on both. Figures are medians.
"""

import argparse
import asyncio
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from shardline.gateway.bench.cases import SUITES
from shardline.gateway.bench.load import run_cases
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.threads import available_threads
from shardline.model.checkpoint import Checkpoint
from tests.support.server import Program, Server, wait_for

FIGURES = ("decode, one stream", "prefill", "8 clients, total")
IDLE_SECONDS = 5


def start_peer(stack: ExitStack, program: str, flags: list[str]) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    stack.enter_context(Program(program, *flags, "--port", port))
    url = f"http://127.0.0.1:{port}"

    def ready() -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success
        return False

    wait_for(ready, "the peer")
    return url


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
        flags = ["-O3", "-march=native", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(threads)]))


def bytes_per_token(model: Path) -> int:
    """Of a dense model: all weights, but for an embedding that is not also the head."""
    sizes = {name: info.data.size for name, info in Checkpoint.open(model).tensors.items()}
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


def idle_cores(processes: list[psutil.Process]) -> float:
    def seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = seconds()
    time.sleep(IDLE_SECONDS)
    return (seconds() - before) / IDLE_SECONDS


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
    with ExitStack() as stack:
        server = stack.enter_context(Server(*flags, "-dev", "none"))
        peer = args.peer if "://" in args.peer else start_peer(stack, args.peer, flags)
        rounds = [
            (measure(server.url), measure(peer), bandwidth(args.threads))
            for _ in range(args.rounds)
        ]
        waits = health_under_load(server.url)
        processes = [psutil.Process(server.process.pid), *server.descendants()]
        idle, memory = idle_cores(processes), max(p.memory_info().rss for p in processes)

    ours, theirs, limits = zip(*rounds, strict=True)
    print(f"{args.model.name}, {args.threads} threads, {Library().name}; tokens/s")
    print(f"{'':20}{'Shardline':>10}{'peer':>10}{'ratio':>8}  ratio in each round")
    for i, figure in enumerate(FIGURES):
        a, b = (statistics.median(run[i] for run in runs) for runs in (ours, theirs))
        each = " ".join(f"{x[i] / y[i]:.2f}" for x, y in zip(ours, theirs, strict=True))
        print(f"{figure:20}{a:10.1f}{b:10.1f}{a / b:8.2f}  {each}")
    rate = statistics.median(run[0] for run in ours) * bytes_per_token(args.model) / 1e9
    limit = statistics.median(limits)
    print(f"decode reads {rate:.1f} GB/s: {rate / limit:.0%} of the {limit:.1f} GB/s measured")
    print(f"under load, /health takes {statistics.median(waits):.1f} ms, at most {max(waits):.0f}")
    print(f"the stage holds {memory / 1e6:.0f} MB; idle, the server uses {idle:.1%} of a core")


if __name__ == "__main__":
    main()
