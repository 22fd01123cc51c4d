"""How fast the gateway, engine and sockets are when the stage does no work.

    python -m benchmarks.ceiling                           # the ceiling itself
    python -m benchmarks.ceiling --step-ms 2 --row-us 30   # how busy they keep a device like a GPU

The load comes from this process, so on few cores it takes its share of them.
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from shardline.kernels.batch import Outputs
from shardline.model.shard import Pending
from shardline.worker.stage import Stage

TOKEN = 300  # a whole word, so that every token makes an event


class IdleShard:
    """Stands in for a shard and its back end. Its device is a clock."""

    forwards = ()
    drafts_in_own_pages = False

    def __init__(self):
        self.backend = self
        self._step_seconds = float(os.environ["IDLE_STEP_MS"]) / 1e3
        self._row_seconds = float(os.environ["IDLE_ROW_US"]) / 1e6
        self._free_at = 0.0

    def memory_bytes(self):
        return 0

    def upload(self, batch):
        return batch

    def run(self, batch):
        cost = self._step_seconds + self._row_seconds * len(batch.tokens)
        self._free_at = max(self._free_at, time.monotonic()) + cost

    def results(self, batch):
        due = self._free_at

        def outputs():
            if (left := due - time.monotonic()) > 0:
                time.sleep(left)
            return Outputs(np.full(len(batch.outputs), TOKEN, np.int32), {})

        return Pending(outputs, None)


class IdleStage(Stage):
    def _load(self):
        self._shard = IdleShard()


@contextmanager
def idle_server(*flags, step_ms=0.0, row_us=0.0):
    from tests.support.models import write_model
    from tests.support.server import Server

    command = (sys.executable, "-c", "from benchmarks.ceiling import serve; serve()")
    env = {"IDLE_STEP_MS": str(step_ms), "IDLE_ROW_US": str(row_us)}
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder) / "tiny.gguf", context=1 << 17)
        sizes = ("-dev", "none", "-np", "256", "-ub", "2048", "-c", "500000")
        flags = *sizes, "--spec-type", "none", *flags  # Drafts of its one token are always right.
        with Server("-m", model, *flags, env=env, command=command, echo=False) as server:
            yield server


def serve():
    from shardline.cli.main import main
    from shardline.fleet import crew

    crew.Stage = IdleStage
    sys.exit(main())


def readings(server, processes):
    text = server.client.get("/metrics").text
    names = ("n_decode_total", "prompt_tokens_total", "tokens_predicted_total")
    counts = [float(re.search(rf"^llamacpp:{name} (\S+)", text, re.M)[1]) for name in names]
    return np.array([time.monotonic(), *counts, *(sum(each.cpu_times()[:2]) for each in processes)])


def main():
    from shardline.bench.cases import Case
    from shardline.bench.load import run_cases

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--step-ms", type=float, default=0.0, help="a step's fixed cost")
    parser.add_argument("--row-us", type=float, default=0.0, help="and its cost for each token")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 64, 256])
    args = parser.parse_args()

    print("clients  tokens/s  first token ms  device busy  CPU us per step: gateway  engine  stage")
    with idle_server(step_ms=args.step_ms, row_us=args.row_us) as server:
        replica = server.replicas()[0]
        pids = server.process.pid, replica["engine"]["pid"], replica["stages"][0]["pid"]
        processes = list(map(psutil.Process, pids))
        for clients in args.clients:
            case = Case(clients, 512, 256, max(2, 16 // clients))
            before = readings(server, processes)
            _, (result,) = asyncio.run(run_cases(server.url, None, lambda _, case=case: [case]))
            seconds, steps, prompt, generated, *cpu = readings(server, processes) - before
            busy = (steps * args.step_ms / 1e3 + (prompt + generated) * args.row_us / 1e6) / seconds
            gateway, engine, stage = (1e6 * each / steps for each in cpu)
            print(
                f"{clients:7} {result.output_tok_s:9.0f} {result.ttft_ms:15.1f} {busy:12.1%} "
                f"{gateway:25.0f} {engine:7.0f} {stage:6.0f}"
            )


if __name__ == "__main__":
    main()
