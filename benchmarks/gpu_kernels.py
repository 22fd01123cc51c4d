#!/usr/bin/env python3
"""Time a model's steps on the GPU, with no server, and show where the time goes.

    gpu_kernels.py MODEL --steps 1x640 64x640 p2048 --vary direct_ahead=0 staged_warps=8

`64x640` decodes 64 sequences at position 640 (`64x640s512`: they share 512 tokens), and `p2048`
prefills 2,048 tokens (`p2048x4096`: from position 4,096).
Each `--vary` is a list of changes to `Tuning`, with commas. A kernel's own
time is that of a graph of its launches in all layers, so it reads more weights than L2 holds.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np
import pynvml

from shardline.kernels import records
from shardline.kernels.batch import OUTPUT, PAGE_TOKENS, SEQUENCE, Batch, Limits
from shardline.kernels.caches import ring_pages
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.device import Device
from shardline.kernels.cuda.launch import Call, Gemm, Launch, ceil_div
from shardline.kernels.cuda.moves import Mover
from shardline.kernels.cuda.recorder import ROWS
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.weight import Weight
from shardline.model.checkpoint import Checkpoint
from shardline.model.costs import model_costs
from shardline.model.families import read_config
from shardline.model.shard import Shard

_NOISE = np.random.default_rng(0).standard_normal(1 << 22, np.float32).astype(np.float16)


@cache
def _card() -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(0)


class Deferred:
    """A recording that is compiled only if it runs."""

    def __init__(self, device: "TimingDevice", calls: Sequence[Call], graph: bool) -> None:
        self._device, self.calls, self._graph = device, calls, graph

    @cached_property
    def _queue(self) -> Callable[[], None]:
        return Device.program(self._device, self.calls, self._graph)

    def __call__(self) -> None:
        self._queue()


class TimingDevice(Device):
    megahertz = 0  # during the last timing; under load, the limit on power lowers it

    def load(self, modules: Any, progress: Any = None) -> None:
        if progress is None:  # not `prepare`, which would compile every bucket
            super().load(modules)

    def program(self, calls: Sequence[Call], graph: bool = False) -> Deferred:
        return Deferred(self, calls, graph)

    def microseconds(self, queue: Callable[[], None], repeats: int = 3) -> float:
        marks = [cupy.cuda.Event() for _ in range(repeats + 1)]
        queue()
        for mark in marks:
            queue()
            mark.record(self.stream)
        marks[-2].synchronize()
        self.megahertz = pynvml.nvmlDeviceGetClockInfo(_card(), pynvml.NVML_CLOCK_SM)
        marks[-1].synchronize()
        return 1e3 * statistics.median(map(cupy.cuda.get_elapsed_time, marks, marks[1:]))


class SharingBackend(CudaBackend):
    """Variants share one copy of the weights and of the caches."""

    def __init__(self, shared: dict[Any, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shared, self._caches = shared, 0

    def matrix(self, weight: Weight, on_host: bool = False) -> Any:
        key = weight.name, weight.rows, weight.data[..., :1, :64].tobytes()
        if key not in self._shared:
            self._shared[key] = super().matrix(weight)
        return self._shared[key]

    def pages(self, *shape: Any) -> Any:
        """With random halves, since the card runs faster on zeros."""
        pages = self._own_or_shared(own := super().pages(*shape))
        if pages is own:
            window, limits = pages.shape.window, self._limits
            count = limits.slots * ring_pages(window) if window else limits.pages
            size = count * pages.shape.page_bytes
            for at in range(0, size, _NOISE.nbytes):
                self._device.write(pages.memory.ptr + at, _NOISE[: (size - at) // 2])
        return pages

    def slots(self, floats: int, on_host: bool = False) -> Any:
        return self._own_or_shared(super().slots(floats))

    def _own_or_shared(self, cache: Any) -> Any:
        self._caches += 1
        self._mover = Mover(self._device.copier, self._limits)  # the old one holds `cache`
        return self._shared.setdefault(self._caches, cache)

    def _make_programs(self, *arguments: Any) -> Any:
        self._programs = super()._make_programs(*arguments)
        return self._programs

    def calls(self, batch: Batch) -> list[Call]:
        frame = self.upload(batch)
        programs: list[Any] = [self._programs[frame.bucket], self._programs[frame.output_rows]]
        return [call for program in programs for call in program.calls]


def make_batch(step: str, vocab: int) -> Batch:
    step, _, shared = step.partition("s")
    size, _, position = step.lstrip("p").partition("x")
    count, rows = (1, int(size)) if step.startswith("p") else (int(size), 1)
    pages = ceil_div(int(position or 0) + rows, PAGE_TOKENS)
    start = int(position or 0)
    sequences = [
        records.Sequence(row=i * rows, count=rows, position=start, slot=i, pages=i * pages)
        for i in range(count)
    ]
    sampler: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    outputs = np.array(
        [records.Output(s.row + rows - 1, 0, 0, **sampler) for s in sequences], OUTPUT
    )
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, vocab, count * rows, np.int32)
    tables = np.int32(rng.permutation(count * pages)).reshape(count, pages)
    common = int(shared or 0) // PAGE_TOKENS
    tables[:, :common] = tables[0, :common]
    return Batch(tokens, np.array(sequences, SEQUENCE), tables.ravel(), outputs)


def label(call: Call) -> str:
    if isinstance(call, Gemm):
        return f"cublas {call.rows}x{call.width}"
    macros = dict(call.module.macros)
    text = f"{call.kernel} {'x'.join(map(str, call.grid))}/{call.threads}"
    if call.kernel == "product":
        units: Any = call.arguments[0]
        text += f" {macros['FORMATS']} k={32 * units[2]}"
        if "wide" in call.module.file:
            shape: Any = call.arguments[-1]
            text += f" {shape[:3]} of {units[3]}" + " kept" * bool(shape[-1])
    return text


def identity(call: Call) -> Any:
    """A product's last argument has its tuning."""
    if isinstance(call, Launch) and call.kernel == "product":
        return label(call), call.module, call.arguments[-1][:5]
    return label(call), getattr(call, "module", None)


def breakdown(device: TimingDevice, calls: list[Call], known: set[Any]) -> str:
    """Of the kernels that differ from the `known` ones."""
    groups = defaultdict(list)
    for call in calls:
        if identity(call) not in known:
            groups[label(call)].append(call)
    lines = []
    for name, group in groups.items():
        # Leave scratch as the last of them finds it: experts read their picks from there.
        if dict(getattr(group[0], "module", ROWS).macros).get("ROUTED") == "1":
            device.program(calls[: next(i for i, c in enumerate(calls) if c is group[-1])])()
        each = device.microseconds(device.program(group, graph=True), 3) / len(group)
        lines.append(f"      {name:<64}{len(group):4} x {each:8.1f} = {each * len(group):7.0f} us")
    return "\n".join(lines)


def main(args: argparse.Namespace) -> None:
    checkpoint = Checkpoint.open(args.model)
    config = read_config(checkpoint)
    costs = model_costs(checkpoint, config)
    read_bytes = costs.head.read_bytes + sum(layer.read_bytes for layer in costs.layers)
    batches = {step: make_batch(step, config.vocab) for step in args.steps}
    rows = max(len(batch.tokens) for batch in batches.values())
    slots = max(len(batch.sequences) for batch in batches.values())
    pages = max(len(batch.pages) for batch in batches.values())
    limits = Limits(rows, slots, pages, slots, config.context, args.kv_type)

    device, shared, variants = TimingDevice(), {}, {}
    for changes in ["", *args.vary]:
        values = dict(change.split("=") for change in changes.split(",") if change)
        tuning = replace(Tuning(), **{name: int(value) for name, value in values.items()})
        backend = SharingBackend(shared, limits, config.hidden, device, tuning)
        shard = Shard(checkpoint, config, range(len(config.layers)), True, True, backend)
        variants[changes or "default"] = backend, shard
    everything = [
        c for b, _ in variants.values() for batch in batches.values() for c in b.calls(batch)
    ]
    device.load(call.module for call in everything if isinstance(call, Launch))

    print(f"{args.model}: one token reads {read_bytes / 1e9:.2f} GB")
    for step, batch in batches.items():
        seen = []
        for name, (backend, _) in variants.items():
            calls = backend.calls(batch)
            shapes = list(map(identity, calls))
            if shapes in seen:
                continue
            seen.append(shapes)
            time = device.microseconds(device.program(calls, graph=True), 7)
            rate = f"{1e6 * len(batch.tokens) / time:7.0f} tokens/s"
            bandwidth = f"{read_bytes / time / 1e3:5.0f} GB/s" if len(batch.tokens) == 1 else ""
            print(
                f"{step:<10}{time:8.0f} us {rate} {device.megahertz} MHz {bandwidth} {name}",
                flush=True,
            )
            if args.kernels:
                print(breakdown(device, calls, set(seen[0]) if seen[1:] else set()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--steps", nargs="+", default=["1x640", "8x640", "64x640", "p512", "p2048"])
    parser.add_argument("--vary", nargs="*", default=[])
    parser.add_argument("--kv-type", default="f16")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel")
    main(parser.parse_args())
