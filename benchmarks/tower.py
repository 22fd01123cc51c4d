"""Time a picture through a vision tower, with no server, and show where the time goes.

    python -m benchmarks.tower --size 1024x1024
    python -m benchmarks.tower mmproj-smolvlm-256m --threads 2

The projector is a file, or a shape of `synth_gguf.py`. A picture's time runs from pixels in host
memory to rows in host memory. On a GPU, a kind of kernel is timed by queueing all its calls.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardline.kernels.cuda.launch import Call, Gemm, Launch
from shardline.kernels.cuda.stack import CudaStack
from shardline.kernels.stacks import MakeStack
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.config import read_tower_config
from shardline.model.encoder.tower import Tower
from tests.support.synth_gguf import PROJECTORS, write_projector


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def time_pictures(
    path: Path, make: MakeStack, size: str, runs: int, loaded: Callable[[], None]
) -> Tower:
    file, start = Checkpoint.open(path), time.perf_counter()
    config = read_tower_config(file)
    width, height = (config.image_size or int(side) for side in size.split("x"))
    tower = Tower(file, config, make, config.rows(height, width))
    print(
        f"{tower.backend.memory_bytes() >> 20:,} MiB, loaded in {time.perf_counter() - start:.1f} s"
    )
    loaded()
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    first, *times = (milliseconds(lambda: tower.start(pixels).rows()) for _ in range(1 + runs))
    median = statistics.median(times)
    print(f"{width} x {height}: {median:.1f} ms, best {min(times):.1f}, first {first:.1f}")
    if not np.isfinite(tower.start(pixels).rows()).all():
        raise SystemExit("the rows are not finite")
    return tower


def time_kinds(calls: Sequence[Call], device: Any, runs: int) -> None:
    kinds: dict[str, list[Call]] = defaultdict(list)
    for call in calls:
        if isinstance(call, Gemm):
            kinds[f"cuBLAS {call.tokens} x {call.width} to {call.rows}"].append(call)
        elif isinstance(call, Launch):
            kinds[call.kernel].append(call)
    times = {}
    for kind, own in kinds.items():
        queue = device.program(own * runs)
        times[kind] = (
            milliseconds(lambda queue=queue: (queue(), device.stream.synchronize())) / runs
        )
    for kind in sorted(times, key=times.__getitem__, reverse=True):
        print(f"{times[kind]:8.2f} ms  {len(kinds[kind]):3} x {kind}")
    print(f"{sum(times.values()):8.2f} ms  in all")


def on_gpu(path: Path, size: str, runs: int) -> None:
    from shardline.kernels.cuda.device import Device

    device, calls = Device(), []
    program = device.program
    # Each part of a picture is made once, at its first use.
    device.program = lambda own: calls.extend(own) or program(own)
    tower = time_pictures(path, partial(CudaStack, device=device), size, runs, calls.clear)
    device.program = program
    time_kinds(calls, device, runs)
    del tower  # whose memory those calls use


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("projector", nargs="?", default="mmproj-qwen3-vl-30b-a3b")
    parser.add_argument("--size", default="1024x1024", help="unless the tower takes one size only")
    parser.add_argument("--threads", type=int, help="run on the CPU")
    parser.add_argument("--runs", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(args.projector)
        if args.projector in PROJECTORS:
            write_projector(args.projector, path := Path(folder, "mmproj.gguf"))
        if args.threads:
            from shardline.kernels.cpu.stack import CpuStack

            make = partial(CpuStack, threads=args.threads)
            time_pictures(path, make, args.size, args.runs, lambda: None)
        else:
            on_gpu(path, args.size, args.runs)


if __name__ == "__main__":
    main()
