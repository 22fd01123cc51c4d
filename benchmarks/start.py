"""How long a server takes to get ready, and how long a stream pauses when its stage is killed.

    python -m benchmarks.start [--runs N] [--against CHECKOUT] [--kill] -- FLAGS OF SERVE

With `--against`, each run alternates with one of another checkout, whose kernels must be built.
"""

import argparse
import os
import re
import signal
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from tests.support.server import ROOT, Server


def cpu_seconds(server):
    total = 0.0
    for process in (psutil.Process(server.process.pid), *server.descendants()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def pause(server):
    """The longest gap in a stream whose first stage is killed after ten tokens."""
    time.sleep(5)  # as in a server that has been up for a while
    victim, arrivals = server.replicas()[0]["stages"][0]["pid"], []
    body = {"prompt": "Once", "n_predict": 400, "ignore_eos": True, "stream": True}
    with server.client.stream("POST", "/completion", json=body) as reply:
        for _ in filter(None, reply.iter_lines()):
            arrivals.append(time.monotonic())
            if len(arrivals) == 10:
                os.kill(victim, signal.SIGKILL)
    return max(later - earlier for earlier, later in pairwise(arrivals))


def measure(checkout, flags, kill):
    roots = [str(checkout / root) for root in ("services", "workers", "kernels")]
    path = os.pathsep.join([*roots, *filter(None, [os.environ.get("PYTHONPATH")])])
    started = time.monotonic()
    with Server(*flags, env={"PYTHONPATH": path}, echo=False) as server:
        figures = {"ready": time.monotonic() - started, "CPU": cpu_seconds(server)}
        server.client.post("/completion", json={"prompt": "Hi", "n_predict": 1}).raise_for_status()
        figures["first token"] = time.monotonic() - started
        if kill:
            figures["pause"] = pause(server)
        print(checkout, *(f"{name} {seconds:.2f} s" for name, seconds in figures.items()), sep="  ")
        for line in re.findall(r"INFO +(.* took .*)", server.log):
            print("   ", line)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--kill", action="store_true")
    parser.add_argument("flags", nargs="+")
    options = parser.parse_args()
    runs = defaultdict(list)
    for _ in range(options.runs):
        for checkout in filter(None, (options.against, ROOT)):
            runs[checkout].append(measure(checkout, options.flags, options.kill))
    for checkout, results in runs.items():
        medians = {name: statistics.median(each[name] for each in results) for name in results[0]}
        print("Median of", checkout, *(f" {name} {each:.2f} s" for name, each in medians.items()))


if __name__ == "__main__":
    main()
