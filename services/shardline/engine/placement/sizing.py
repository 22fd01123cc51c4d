"""Sizes a replica's KV pool, slots and steps: as asked, or else from the memory that is left."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from shardline.engine.placement.devices import Memory
from shardline.engine.placement.footprint import Footprint, Layout
from shardline.engine.placement.settings import PlacementSettings
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.model.costs import ModelCosts

# Only a pipeline without a CPU stage gets the GPU's figures.
LEAST_STEP_TOKENS, GPU_STEP_TOKENS = 512, 2048
GPU_RUNNING, CPU_RUNNING = 256, 32
LEAST_RUNNING = 4
# Scoring a prompt needs an output for every token, so even `-np 1` gets this many in a step.
LEAST_OUTPUTS = 32
# Two keep the end of the last turn and a shared system prompt.
LEAST_SNAPSHOTS, MOST_SNAPSHOTS, MOST_SNAPSHOT_BYTES = 2, 64, 4 << 30
# Bounds the scheduler's own tables when a small model meets a large device.
MOST_POOL_TOKENS = 1 << 21


@dataclass(frozen=True)
class Sizes:
    pool_tokens: int
    running: int
    snapshots: int
    step_tokens: int


@dataclass(frozen=True)
class Sizer:
    settings: PlacementSettings
    costs: ModelCosts

    def least(self) -> Sizes:
        """What a layout must have room for."""
        settings, config = self.settings, self.costs.config
        step = self._capped(settings.step_tokens or LEAST_STEP_TOKENS)
        return Sizes(
            settings.pool_tokens or min(settings.least_pool_tokens, config.context),
            settings.max_running or min(LEAST_RUNNING, step),
            LEAST_SNAPSHOTS if config.recurrent else 0,
            step,
        )

    def limits(self, sizes: Sizes) -> Limits:
        step_tokens = max(sizes.step_tokens, sizes.running)
        return Limits(
            step_tokens=step_tokens,
            outputs=min(max(sizes.running, LEAST_OUTPUTS), step_tokens),
            pages=math.ceil(sizes.pool_tokens / PAGE_TOKENS),
            slots=sizes.running + sizes.snapshots,
            context=min(sizes.pool_tokens, self.costs.config.context),
            kv_type=self.settings.kv_type,
        )

    def footprint(self, sizes: Sizes) -> Footprint:
        return Footprint(self.costs, self.limits(sizes), self.settings.threads)

    def grow(self, layout: Layout, least: Sizes, spare: Mapping[Memory, float]) -> Sizes:
        """Spend spare bytes on each size in turn. A share is of them all, earlier spending too."""
        settings, config = self.settings, self.costs.config
        on_gpus = all(stage.device.is_gpu for stage in layout)
        base = self.footprint(least).by_memory(layout)

        def largest(share: float, options: range, sized: Callable[[int], Sizes]) -> Sizes:
            def too_large(option: int) -> bool:
                held = self.footprint(sized(option)).by_memory(layout)
                return any(held[memory] - base[memory] > share * spare[memory] for memory in held)

            # Each try is a dry run, and memory is often ample.
            if options and not too_large(options[-1]):
                return sized(options[-1])
            return sized(
                options.start + options.step * bisect_left(options[1:], True, key=too_large)
            )

        sizes = least
        if config.recurrent:
            slot_bytes = sum(layer.slot_bytes for layer in self.costs.layers)
            most = min(MOST_SNAPSHOTS, MOST_SNAPSHOT_BYTES // slot_bytes)
            options = range(least.snapshots, most + 1)
            sizes = largest(1 / 8, options, lambda count: replace(sizes, snapshots=count))
        if settings.step_tokens is None and on_gpus:
            options = range(least.step_tokens, self._capped(GPU_STEP_TOKENS) + 1, 128)
            sizes = largest(1 / 3, options, lambda count: replace(sizes, step_tokens=count))
        if settings.max_running is None:
            most = min(GPU_RUNNING if on_gpus else CPU_RUNNING, sizes.step_tokens)
            options = range(least.running, most + 1)
            sizes = largest(1 / 2, options, lambda count: replace(sizes, running=count))
        if settings.pool_tokens is None:
            # Pages beyond what running requests can fill still serve the prefix cache.
            most = config.context * max(sizes.running, CPU_RUNNING)
            most = min(most, max(MOST_POOL_TOKENS, config.context))
            options = range(least.pool_tokens, most + 1, PAGE_TOKENS)
            sizes = largest(1, options, lambda count: replace(sizes, pool_tokens=count))
        return sizes

    def _capped(self, step: int) -> int:
        return min(step, self.settings.most_step_tokens or step, self.settings.pool_tokens or step)
