"""Time the samplers on one back end, with no model and no server.

    python -m benchmarks.samplers cuda --rows 1 64

A step here is a head of width 64 and the sampler, from its launch until the tokens are on the host.
Read each line against the first. The engine's time is that of building one sequence's share of a
step, in a context of words with Zipf's frequencies.
"""

import argparse
import statistics
import time
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from shardline.engine.request import Request, Sampling
from shardline.engine.scheduling.builder import StepBuilder
from shardline.engine.scheduling.sequence import Sequence
from shardline.kernels.backend import Norm
from shardline.kernels.batch import PAGE_TOKENS, Batch, Limits
from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.weight import Weight

HIDDEN, REPEATS = 64, 50
_DRY: dict[str, Any] = {"dry_multiplier": 0.8, "dry_penalty_last_n": -1}
_OPEN: dict[str, Any] = {"top_k": 0, "top_p": 1.0}
CASES = {
    "greedy": Sampling(temperature=0),
    "defaults": Sampling(),
    "defaults, DRY": Sampling(**_DRY),
    "defaults, XTC": Sampling(xtc_probability=1),
    "defaults, typical": Sampling(typical_p=0.9),
    "defaults, temperature first": Sampling(samplers=("temperature", "top_k", "top_p", "min_p")),
    "min-p, DRY, XTC": Sampling(xtc_probability=1, **_DRY, **_OPEN),
    "top-n-sigma alone": Sampling(top_n_sigma=1, min_p=0, **_OPEN),
    "top-p alone": Sampling(top_k=0, min_p=0),
    "typical alone": Sampling(typical_p=0.9, min_p=0, **_OPEN),
}


class Head:
    def __init__(self, backend: Any, vocabulary: int) -> None:
        values = np.random.default_rng(0).normal(0, 3 / HIDDEN**0.5, (vocabulary, HIDDEN))
        weight = Weight("head", GGMLQuantizationType.F16, values.astype(np.float16).view(np.uint8))
        matrix, norm = backend.matrix(weight), Norm(backend.vector(np.ones(HIDDEN, np.float32)), 0)

        def forward(frame: Any) -> None:
            if len(frame.batch.outputs):
                backend.sample(frame, *backend.linear(backend.norm_outputs(frame, norm), [matrix]))
            backend.release()

        self._backend, self._run = backend, backend.prepare(forward, lambda: None)

    def seconds(self, batch: Batch) -> float:
        frame = self._backend.upload(batch)
        rows = np.random.default_rng(1).standard_normal((len(batch.tokens), HIDDEN), np.float32)
        self._backend.write(frame, rows)
        self._backend.read(frame)()  # waits for the uploads
        started = time.perf_counter()
        self._run(frame)
        self._backend.outputs(frame)()
        return time.perf_counter() - started


def decoding(sampling: Sampling, prompt: list[int], slot: int) -> Sequence:
    request = Request(prompt, REPEATS, sampling)
    sequence = Sequence(slot, slot, request, [], len(prompt) + REPEATS, 0.0)
    sequence.start(slot, array("i", [0] * (len(prompt) // PAGE_TOKENS + 1)), 0)
    return sequence


def batch_of(sequences: list[Sequence]) -> Batch:
    builder = StepBuilder()
    for sequence in sequences:
        sequence.scheduled = len(sequence.tokens) - 1
        builder.add_decode(sequence)
    return builder.finish(np.empty((0, 3), np.int32), np.empty(0, np.int32)).batch()


def engine_seconds(sequence: Sequence, next_token: Callable[[], int]) -> float:
    """For a step that is queued ahead."""
    builder = StepBuilder()
    sequence.tokens.append(next_token())
    sequence.scheduled = len(sequence.tokens)
    started = time.perf_counter()
    builder.add_decode(sequence)
    return time.perf_counter() - started


def microseconds(measure: Callable[[], float]) -> str:
    return f"{1e6 * statistics.median(measure() for _ in range(REPEATS)):10.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend", choices=["cpu", "cuda"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1])
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--context", type=int, default=32768)
    options = parser.parse_args()
    most = max(options.rows)
    limits = Limits(most, most, 1, most, options.context)
    make = partial(CpuBackend, threads=1) if options.backend == "cpu" else CudaBackend
    head = Head(make(limits, HIDDEN), options.vocabulary)
    words = np.random.default_rng(2).zipf(1.1, options.context + REPEATS) % options.vocabulary
    prompt, reply = words[:-REPEATS].tolist(), words[-REPEATS:].tolist()

    print(f"{'microseconds':28}", *(f"{rows:5} rows" for rows in options.rows), f"{'engine':>10}")
    for name, sampling in CASES.items():
        sequences = [decoding(sampling, prompt, slot) for slot in range(most)]
        steps = [partial(head.seconds, batch_of(sequences[:rows])) for rows in options.rows]
        engine = partial(engine_seconds, sequences[0], iter(reply).__next__)
        print(f"{name:28}", *map(microseconds, [*steps, engine]))


if __name__ == "__main__":
    main()
