"""Sizes a replica's KV pool, slots and steps: as asked, or else from the memory that is left."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from shardline.engine.placement.devices import Memory
from shardline.engine.placement.footprint import Footprint, Layout
from shardline.engine.placement.offload import Offload
from shardline.engine.placement.settings import PlacementSettings
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.model.costs import ModelCosts

# Only a pipeline without a CPU stage gets the GPU's figures.
LEAST_STEP_TOKENS, GPU_STEP_TOKENS = 512, 2048
# For one long prompt while no sequence is decoding.
WIDE_STEP_TOKENS = 8192
# Streamed weights cross the bus once for each step. Fitting makes room for the first size.
STREAMED_STEP_TOKENS, MOST_STREAMED_STEP_TOKENS = 2048, 4096
GPU_RUNNING, CPU_RUNNING = 256, 32
LEAST_RUNNING = 4
# Scoring a prompt needs an output for every token, so even `-np 1` gets this many in a step.
LEAST_OUTPUTS = 32
# The pool has spare pages for so many snapshots. Two keep the last turn.
LEAST_SNAPSHOTS, MOST_SNAPSHOTS, MOST_SNAPSHOT_BYTES = 2, 64, 4 << 30
# Bounds the scheduler's own tables when a small model meets a large device.
MOST_POOL_TOKENS = 1 << 21


@dataclass(frozen=True)
class Sizes:
    pool_tokens: int
    running: int
    snapshots: int
    step_tokens: int
    shared_step_tokens: int | None = None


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
        projector = self.settings.projector
        # A picture whose rows see each other must fit one step, beside all decodes.
        whole_rows = projector.most_rows if projector and projector.whole else 0
        step_tokens = max(sizes.step_tokens, sizes.running + whole_rows)
        return Limits(
            step_tokens=step_tokens,
            outputs=min(max(sizes.running, LEAST_OUTPUTS), step_tokens),
            pages=math.ceil(sizes.pool_tokens / PAGE_TOKENS) + self.spare_pages(sizes),
            slots=sizes.running,
            context=min(sizes.pool_tokens, self.costs.config.context),
            kv_type=self.settings.kv_type,
            snapshot_pages=self.costs.snapshot_pages,
            drafts=self.settings.speculation.most,
            picture_parts=projector.parts if projector else 0,
            whole_pictures=whole_rows > 0,
        )

    def spare_pages(self, sizes: Sizes) -> int:
        """A snapshot takes one more page if it ends inside one."""
        return sizes.snapshots * (self.costs.snapshot_pages + 1)

    def least_to_stream(self) -> Sizes:
        """What a layout should have room for before it fills the card with weights."""
        settings, least = self.settings, self.least()
        if settings.step_tokens or not settings.op_offload:
            return least
        return replace(least, step_tokens=self._capped(STREAMED_STEP_TOKENS))

    def footprint(self, sizes: Sizes, offload: Offload | None = None) -> Footprint:
        threads, projector = self.settings.threads, self.settings.projector
        return Footprint(self.costs, self.limits(sizes), threads, offload, projector)

    def grow(self, layout: Layout, least: Sizes, spare: Mapping[Memory, float]) -> Sizes:
        """Spend spare bytes on each size in turn. A share is of them all, earlier spending too."""
        settings, config = self.settings, self.costs.config
        footprint = self.footprint(least)
        base = footprint.by_memory(layout)
        on_gpus = not any(map(footprint.uses_cpu, layout))
        streams = not on_gpus and settings.op_offload and all(s.device.is_gpu for s in layout)

        def largest(share: float, options: range, sized: Callable[[int], Sizes]) -> Sizes:
            def too_large(option: int) -> bool:
                held = self.footprint(sized(option)).by_memory(layout)
                return any(held[memory] - base[memory] > share * spare[memory] for memory in held)

            # Each try is a dry run, and memory is often spent, or ample.
            if len(options) < 2 or too_large(options[1]):
                return sized(options.start)
            if not too_large(options[-1]):
                return sized(options[-1])
            return sized(
                options.start + options.step * bisect_left(options[1:], True, key=too_large)
            )

        def with_step(share: float, most: int, stride: int = 128) -> Sizes:
            options = range(sizes.step_tokens, self._capped(most) + 1, stride)
            return largest(share, options, lambda count: replace(sizes, step_tokens=count))

        sizes = least
        if settings.step_tokens is None and streams:
            sizes = with_step(1, STREAMED_STEP_TOKENS)
            sizes = with_step(1 / 2, MOST_STREAMED_STEP_TOKENS)
            grown = self.footprint(sizes).by_memory(layout)
            spare = {memory: spare[memory] - grown[memory] + base[memory] for memory in base}
            base = grown
        if config.recurrent:
            slot_bytes = sum(layer.slot_bytes for layer in self.costs.layers)
            most = min(MOST_SNAPSHOTS, MOST_SNAPSHOT_BYTES // slot_bytes)
            options = range(least.snapshots, most + 1)
            sizes = largest(1 / 8, options, lambda count: replace(sizes, snapshots=count))
        if settings.step_tokens is None and on_gpus:
            sizes = with_step(1 / 3, GPU_STEP_TOKENS)
            # An integrated GPU is so slow that a wide step saves nothing, and might time out.
            discrete = not any(stage.device.memory.system for stage in layout)
            if discrete and sizes.step_tokens == GPU_STEP_TOKENS >= sizes.running:
                sizes = with_step(1 / 5, WIDE_STEP_TOKENS, GPU_STEP_TOKENS)
                sizes = replace(sizes, shared_step_tokens=GPU_STEP_TOKENS)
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
