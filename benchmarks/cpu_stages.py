"""Compare two CPU stages of one thread each with one such stage, at 8 clients.

    python -m benchmarks.cpu_stages MODEL.gguf

Two one-thread replicas are the limit: they run the same batches on the same cores, and never wait
for each other. The servers stay up and take the load in turn, so that a machine's slow minutes fall
on all of them.
"""

import argparse
import asyncio
import statistics
from contextlib import ExitStack
from pathlib import Path

from shardline.bench.cases import SUITES
from shardline.bench.load import run_cases
from tests.support.server import Server

PLACEMENTS = {
    "one stage": ("-dev", "CPU"),
    "two stages": ("-dev", "CPU,CPU"),
    "two replicas": ("-dev", "CPU", "--replicas", "2"),
}


def measure(server: Server) -> float:
    _, [result] = asyncio.run(run_cases(server.url, None, lambda target: SUITES["cpu"][1:]))
    return result.output_tok_s


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    flags = "-m", str(args.model.resolve()), "-t", "1", "-np", "8", "-c", "4096"
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Server(*flags, *placement, echo=False))
            for placement in PLACEMENTS.values()
        ]
        for server in servers:
            server.wait_all_ready()
        rounds = [[measure(server) for server in servers] for _ in range(args.rounds)]
    for index, name in enumerate(PLACEMENTS):
        rate = statistics.median(rates[index] for rates in rounds)
        ratios = [rates[index] / rates[0] for rates in rounds]
        print(
            f"{name}: {rate:.1f} tokens/s, {statistics.median(ratios):.2f} times one stage"
            f" ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
