"""Single changes to the flags that make a model fit, each tried out."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from shardline.engine.placement.patterns import EXPERTS, first_layers, is_expert
from shardline.engine.placement.sizing import Sizer
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.names import CPU

_CONTEXT_STEP = 256  # a suggested `-c` is a multiple of this


def remedies(sizer: Sizer, nodes: Sequence[Inventory], fits: Callable[..., bool]) -> Iterator[str]:
    """`fits` takes changes to the settings."""
    settings = sizer.settings
    if (settings.replicas or 1) > 1 and fits(replicas=1):
        yield "--replicas 1"
    if (settings.max_running or 1) > 1 and fits(max_running=1):
        yield "-np 1"
    contexts = range(_CONTEXT_STEP, sizer.least().pool_tokens, _CONTEXT_STEP)
    if count := bisect_left(contexts, True, key=lambda tokens: not fits(pool_tokens=tokens)):
        yield f"-c {contexts[count - 1]}"
    if not settings.needs_gpus:
        return
    if not all(gpu.problem for node in nodes for gpu in node.gpus):
        projector = settings.projector
        if projector and projector.offload and fits(projector=replace(projector, offload=False)):
            yield "--no-mmproj-offload"
        yield from _offloads(sizer, fits)
    if fits(devices=(CPU,)):
        yield "-dev none"


def _offloads(sizer: Sizer, fits: Callable[..., bool]) -> Iterator[str]:
    """Too much on the host may not fit either, so these are tried in turn."""
    layers, overrides = sizer.costs.layers, sizer.settings.overrides
    counts = range(1, len(layers) + 1)
    if any(is_expert(name) for layer in layers for name in layer.matrices):
        moved = (n for n in counts if fits(overrides=(*overrides, (first_layers(n, EXPERTS), CPU))))
        if count := next(moved, 0):
            yield f"--n-cpu-moe {count}"
    if count := next((n for n in range(len(layers) + 1, 0, -1) if fits(gpu_layers=n)), 0):
        yield f"-ngl {count}"
