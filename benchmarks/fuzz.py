"""Send seeded schemas, grammars and regexes to a real server, beside steady chat.

    python -m benchmarks.fuzz [--seconds 600] [--seed 0] [--model FILE]

It fails if a process of the server ends, a reply is a 5xx, or a chat takes over a second longer
than on the idle server. To send one request again, give its seed and `--seconds 0`.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests.api.fuzzing import fuzz, time_chat
from tests.api.harness import write_chat_model
from tests.support.server import Server
from tests.support.templates import MAY_THINK

MAX_DELAY_SECONDS = 1.0
COSTLY_SHARE = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="of the first request")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--model", help="by default, a tiny random one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_chat_model(Path(folder, "chat.gguf"), MAY_THINK)
        with Server("-m", model, "-dev", "none", "-t", "1", "-np", "32", echo=False) as server:
            return run(server, options)


def run(server: Server, options: argparse.Namespace) -> int:
    def seeds(seconds: float) -> Iterator[int]:
        end = time.monotonic() + seconds
        later = itertools.count(options.seed + 1)
        return itertools.chain(
            [options.seed], itertools.takewhile(lambda _: time.monotonic() < end, later)
        )

    idle = statistics.median(time_chat(server.client)[0] for _ in range(20))
    workers = server.replicas()
    findings = fuzz(server.url, seeds(options.seconds), options.clients, COSTLY_SHARE)
    for outcome, count in findings.outcomes.most_common():
        print(f"{count:8,} {outcome}")
    chats = findings.chat_seconds or [idle]
    print(
        f"{len(chats):,} chats: median {1e3 * statistics.median(chats):.0f} ms, "
        f"slowest {1e3 * max(chats):.0f} ms; {1e3 * idle:.0f} ms on the idle server"
    )
    problems = [f"seed {seed}: {outcome}" for seed, outcome in findings.failures[:20]]
    if server.process.poll() is not None or server.replicas() != workers:
        problems.append("a process of the server ended")
    if max(chats) - idle > MAX_DELAY_SECONDS:
        problems.append(f"a chat was delayed by over {MAX_DELAY_SECONDS:g} s")
    print("\n".join(problems) or "Passed")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
