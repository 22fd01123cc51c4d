"""Turns flags, a model's costs and the nodes' inventories into a Plan."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardline.engine.placement.devices import Memory
from shardline.engine.placement.errors import DoesNotFitError, PlacementError, spell_bytes
from shardline.engine.placement.footprint import Layout
from shardline.engine.placement.layout import LayoutChooser
from shardline.engine.placement.settings import PlacementSettings
from shardline.engine.placement.sizing import Sizer, Sizes
from shardline.engine.plan import Plan, ReplicaPlan, StagePlan
from shardline.model.costs import ModelCosts
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.launch_queues import decide_launch_queues
from shardline.worker.devices.names import CPU

_CONTEXT_STEP = 256  # a suggested `-c` is a multiple of this


@dataclass(frozen=True)
class _Fit:
    """Layouts that hold their least sizes."""

    layouts: list[Layout]
    sizes: Sizes
    needed: Counter[Memory]
    notes: list[str]


@dataclass(frozen=True)
class Planner:
    settings: PlacementSettings
    costs: ModelCosts

    def place(self, nodes: Sequence[Inventory]) -> Plan:
        """Raises PlacementError. When memory is short, its message has flags that would fit."""
        try:
            fit = self._fit(nodes)
        except DoesNotFitError as error:
            remedies = ", or ".join(self._remedies(nodes))
            advice = f"It fits with {remedies}." if remedies else "Take a smaller quantization."
            raise DoesNotFitError(f"{error} {advice}") from None

        sharers = Counter(
            memory for layout in fit.layouts for memory in {s.device.memory for s in layout}
        )
        spare = {
            memory: self._spare(memory, fit.needed[memory]) / sharers[memory] for memory in sharers
        }
        cpu_stages = Counter(
            stage.device for layout in fit.layouts for stage in layout if not stage.device.is_gpu
        )
        threads = {
            device.node.node: self.settings.threads or max(device.node.threads // count, 1)
            for device, count in cpu_stages.items()
        }
        replicas = tuple(
            self._replica(layout, self._sizer.grow(layout, fit.sizes, spare), threads)
            for layout in fit.layouts
        )
        queues = (stage.launch_queues for replica in replicas for stage in replica.stages)
        warnings = dict.fromkeys(queue.warning for queue in queues if queue and queue.warning)
        return Plan(replicas, (*self._widenings(), *fit.notes, *warnings))

    def most_gpu_layers(self, nodes: Sequence[Inventory]) -> int:
        """The largest `-ngl` that fits, or 0."""
        if not self.settings.needs_gpus or all(gpu.problem for n in nodes for gpu in n.gpus):
            return 0
        counts = range(len(self.costs.layers) + 1, 0, -1)
        return next((count for count in counts if self._fits(nodes, gpu_layers=count)), 0)

    @property
    def _sizer(self) -> Sizer:
        return Sizer(self.settings, self.costs)

    def _fit(self, nodes: Sequence[Inventory]) -> _Fit:
        chooser = LayoutChooser(self._sizer, nodes)
        layouts = chooser.choose()
        sizes = self._sizer.least()
        needed = self._needed(layouts, sizes)
        if _short(needed) and self.settings.max_running is None:
            sizes = replace(sizes, running=1)
            needed = self._needed(layouts, sizes)
        if (memory := _short(needed)) and self.settings.check_memory:
            raise DoesNotFitError(
                f"{memory.label} is too full: {spell_bytes(needed[memory])} "
                f"({needed[memory]} bytes) are needed with a context of {sizes.pool_tokens} "
                f"tokens, and {spell_bytes(memory.free_bytes)} ({memory.free_bytes} bytes) "
                "are free."
            )
        return _Fit(layouts, sizes, needed, chooser.notes)

    def _needed(self, layouts: Sequence[Layout], sizes: Sizes) -> Counter[Memory]:
        return sum(map(self._sizer.footprint(sizes).by_memory, layouts), Counter())

    def _spare(self, memory: Memory, needed: int) -> float:
        spare = max(memory.free_bytes - self.settings.margin_bytes - needed, 0)
        # The prefix cache fills any pool in time, and system memory is other programs' too.
        return spare / 2 if memory.system else spare

    def _replica(self, layout: Layout, sizes: Sizes, threads: dict[str | None, int]) -> ReplicaPlan:
        footprint = self._sizer.footprint(sizes)
        distinct_gpus = len({stage.device for stage in layout if stage.device.is_gpu})
        stages = []
        for stage in layout:
            node, gpu = stage.device.node, stage.device.gpu
            plan = StagePlan(CPU, stage.layers, footprint.held_bytes(stage), node=node.node)
            if gpu is None:
                stages.append(replace(plan, threads=threads[node.node]))
                continue
            queues = decide_launch_queues(
                self.settings.launch_queues, distinct_gpus, node.tegra, node.launch_queues
            )
            stages.append(replace(plan, device=gpu.device, gpu_uuid=gpu.uuid, launch_queues=queues))
        limits = self._sizer.limits(sizes)
        return ReplicaPlan(tuple(stages), limits, sizes.running, self.costs.config.recurrent)

    def _widenings(self) -> Iterator[str]:
        for widening in self.costs.widened:
            yield (
                f"{widening.type} has no kernel, so {widening.tensors} tensor(s) are widened to "
                f"F16 as they load, which takes {spell_bytes(widening.extra_bytes)} more memory."
            )

    def _remedies(self, nodes: Sequence[Inventory]) -> Iterator[str]:
        """Single changes to the flags, each tried out."""
        settings = self.settings
        if (settings.replicas or 1) > 1 and self._fits(nodes, replicas=1):
            yield "--replicas 1"
        if (settings.max_running or 1) > 1 and self._fits(nodes, max_running=1):
            yield "-np 1"
        contexts = range(_CONTEXT_STEP, self._sizer.least().pool_tokens, _CONTEXT_STEP)
        if count := bisect_left(contexts, True, key=lambda c: not self._fits(nodes, pool_tokens=c)):
            yield f"-c {contexts[count - 1]}"
        if layers := self.most_gpu_layers(nodes):
            yield f"-ngl {layers}"
        if settings.needs_gpus and self._fits(nodes, devices=(CPU,)):
            yield "-dev none"

    def _fits(self, nodes: Sequence[Inventory], **changes: Any) -> bool:
        try:
            Planner(replace(self.settings, **changes), self.costs)._fit(nodes)
        except PlacementError:
            return False
        return True


def _short(needed: Counter[Memory]) -> Memory | None:
    return next((memory for memory, count in needed.items() if count > memory.free_bytes), None)
