"""Turns flags, a model's costs and the nodes' inventories into a Plan."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardline.engine.placement.devices import Memory
from shardline.engine.placement.errors import DoesNotFitError, PlacementError, spell_bytes
from shardline.engine.placement.footprint import Layout
from shardline.engine.placement.layout import LayoutChooser
from shardline.engine.placement.offload import Offload, describe
from shardline.engine.placement.remedies import remedies
from shardline.engine.placement.settings import PlacementSettings
from shardline.engine.placement.sizing import Sizer, Sizes
from shardline.engine.placement.tier import shortfall, with_tier
from shardline.engine.plan import Plan, ReplicaPlan, StagePlan
from shardline.model.costs import ModelCosts
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.launch_queues import decide_launch_queues
from shardline.worker.devices.names import CPU

# With a CPU stage, for `ReplicaPlan.doubtful_snapshots`.
DOUBTFUL_STATE_BYTES, LEAST_DOUBTFUL_SNAPSHOTS = 256 << 20, 8


@dataclass(frozen=True)
class _Fit:
    """Layouts that hold their least sizes."""

    layouts: list[Layout]
    sizes: Sizes
    needed: Counter[Memory]
    notes: list[str]

    @property
    def mixed(self) -> bool:
        """Whether there are both CPU and GPU stages."""
        return len({stage.device.is_gpu for layout in self.layouts for stage in layout}) == 2


@dataclass(frozen=True)
class Planner:
    settings: PlacementSettings
    costs: ModelCosts

    def place(self, nodes: Sequence[Inventory]) -> Plan:
        """Raises PlacementError. When memory is short, its message has flags that would fit."""
        try:
            fit = self._fit(nodes)
        except DoesNotFitError as error:
            flags = ", or ".join(remedies(self._sizer, nodes, partial(self._fits_well, nodes)))
            advice = f"It fits with {flags}." if flags else "Take a smaller quantization."
            if not self._may_go_blind:
                raise DoesNotFitError(f"{error} {advice}") from None
            return self._blind(nodes, f"With its projector, {error} {advice}")
        for first, *_ in fit.layouts:
            if self._may_go_blind and (problem := first.device.node.projector_problem):
                return self._blind(nodes, problem)

        least = self._sizer.footprint(fit.sizes)
        sharers = Counter(memory for layout in fit.layouts for memory in least.by_memory(layout))
        spare = {
            memory: self._spare(memory, fit.needed[memory]) / sharers[memory] for memory in sharers
        }
        teams = Counter(
            s.device.system_memory for layout in fit.layouts for s in layout if least.has_team(s)
        )
        cores = {node.node: node.threads for node in nodes}
        threads = {
            memory.node: self.settings.threads or max(cores[memory.node] // count, 1)
            for memory, count in teams.items()
        }
        grown = [(layout, self._sizer.grow(layout, fit.sizes, spare)) for layout in fit.layouts]
        room = self._tier_room(fit, grown)
        replicas = tuple(
            with_tier(self._replica(layout, sizes, threads), layout, self.settings, room)
            for layout, sizes in grown
        )
        queues = (stage.launch_queues for replica in replicas for stage in replica.stages)
        warnings = dict.fromkeys(queue.warning for queue in queues if queue and queue.warning)
        notes = *self._widenings(), *fit.notes, *shortfall(replicas, self.settings), *warnings
        return Plan(replicas, notes)

    @property
    def _sizer(self) -> Sizer:
        return Sizer(self.settings, self.costs)

    @property
    def _may_go_blind(self) -> bool:
        return self.settings.projector is not None and not self.settings.needs_projector

    def _blind(self, nodes: Sequence[Inventory], cause: str) -> Plan:
        plan = Planner(replace(self.settings, projector=None), self.costs).place(nodes)
        return replace(plan, notes=(f"The model will take no pictures. {cause}", *plan.notes))

    def _fit(self, nodes: Sequence[Inventory]) -> _Fit:
        flagged = Offload.of(self.settings, self.costs)
        fit = self._joined(nodes, flagged) or self._attempt(nodes, flagged)
        if (memory := _short(fit.needed)) and self.settings.check_memory:
            needed = fit.needed[memory]
            raise DoesNotFitError(
                f"{memory.label} is too full: {spell_bytes(needed)} "
                f"({needed} bytes) are needed with a context of {fit.sizes.pool_tokens} "
                f"tokens, and {spell_bytes(memory.free_bytes)} ({memory.free_bytes} bytes) "
                "are free."
            )
        return replace(fit, notes=[*flagged.notes, *fit.notes, *self._unmet(fit, nodes, flagged)])

    def _may_join(self, nodes: Sequence[Inventory]) -> bool:
        """Whether the layers that `-ngl` leaves on the host are better off in the GPU's stage."""
        settings = self.settings
        gpus = [gpu for node in nodes for gpu in node.gpus if not gpu.problem]
        wanted = settings.op_offload and CPU not in settings.devices
        own_memory = bool(gpus) and not any(gpu.free_bytes is None for gpu in gpus)
        return wanted and own_memory and settings.host_layers(len(self.costs.layers)) > 0

    def _joined(self, nodes: Sequence[Inventory], flagged: Offload) -> _Fit | None:
        """Those layers' caches are on the card if that leaves the margin, and else on the host."""
        if not self._may_join(nodes):
            return None
        layers = self.settings.host_layers(len(self.costs.layers))
        for host_caches, margin in ((False, self.settings.margin_bytes), (True, 0)):
            fit = self._attempt(nodes, flagged.joining(layers, self.costs, host_caches))
            if not _short(fit.needed, margin):
                return fit
        return None

    def _attempt(self, nodes: Sequence[Inventory], offload: Offload) -> _Fit:
        chooser = LayoutChooser(self._sizer, nodes, offload)
        layouts = chooser.choose()
        sizes = self._sizer.least()
        footprint = self._sizer.footprint(sizes, offload)
        for stage in (stage for layout in layouts for stage in layout):
            if name := footprint.stray(stage):
                raise PlacementError(
                    f"-ot cannot put {name} on {offload.cards[name]}: its stage is on "
                    f"{stage.device.name}, and a stage's matrices are on its own device or on "
                    "the CPU. -dev and -ts set the stages."
                )
        needed = self._needed(layouts, sizes)
        if _short(needed) and self.settings.max_running is None:
            sizes = replace(sizes, running=1)
            needed = self._needed(layouts, sizes)
        return _Fit(layouts, sizes, needed, chooser.notes)

    def _unmet(self, fit: _Fit, nodes: Sequence[Inventory], flagged: Offload) -> Iterator[str]:
        devices = [stage.device for layout in fit.layouts for stage in layout]
        if flagged.host and any(device.is_gpu and device.memory.system for device in devices):
            yield "The GPU shares system memory, so nothing is moved off it, or copied to it."
        if self._may_join(nodes) and fit.mixed:
            yield (
                "There is no room to bring the CPU's layers to the GPU for prompts, which makes "
                "those much slower. A lower -ngl leaves room."
            )

    def _needed(self, layouts: Sequence[Layout], sizes: Sizes) -> Counter[Memory]:
        return sum(map(self._sizer.footprint(sizes).by_memory, layouts), Counter())

    def _spare(self, memory: Memory, needed: int) -> float:
        spare = max(memory.free_bytes - self.settings.margin_bytes - needed, 0)
        spare = int(spare * self.settings.spare_share)
        # The prefix cache fills any pool in time, and system memory is other programs' too.
        return spare / 2 if memory.system else spare

    def _tier_room(self, fit: _Fit, grown: list[tuple[Layout, Sizes]]) -> dict[Memory, float]:
        """For each replica. A size that is asked for may take more than an automatic one."""
        held = sum((self._needed([layout], sizes) for layout, sizes in grown), Counter[Memory]())
        sharers = Counter(
            memory for layout in fit.layouts for memory in {s.device.system_memory for s in layout}
        )

        def room(memory: Memory) -> float:
            if (self.settings.tier_bytes or 0) > 0:
                return memory.free_bytes - self.settings.margin_bytes - held[memory]
            return self._spare(memory, fit.needed[memory]) + fit.needed[memory] - held[memory]

        return {memory: room(memory) / count for memory, count in sharers.items()}

    def _replica(self, layout: Layout, sizes: Sizes, threads: dict[str | None, int]) -> ReplicaPlan:
        footprint = self._sizer.footprint(sizes)
        distinct_gpus = len({stage.device for stage in layout if stage.device.is_gpu})
        stages = []
        for stage in layout:
            node, gpu = stage.device.node, stage.device.gpu
            plan = StagePlan(CPU, stage.layers, footprint.held_bytes(stage), node=node.node)
            plan = replace(plan, page_bytes=footprint.page_bytes(stage))
            plan = replace(plan, tower_bytes=sum(footprint.picture_bytes(stage)))
            if footprint.has_team(stage):
                plan = replace(plan, threads=threads[node.node])
            if gpu is None:
                stages.append(plan)
                continue
            if host_bytes := footprint.host_bytes(stage):
                host = footprint.own_share(stage)
                parts = [describe(host, stage.layers, self.costs)]
                if stage.first and (projector := self.settings.projector):
                    parts += ["vision tower"] * (not projector.offload) + ["pictures' rows"]
                on_host = ", ".join(filter(None, parts))
                plan = replace(plan, host=host, host_bytes=host_bytes, on_host=on_host)
            queues = decide_launch_queues(
                self.settings.launch_queues, distinct_gpus, node.tegra, node.launch_queues
            )
            stages.append(replace(plan, device=gpu.device, gpu_uuid=gpu.uuid, launch_queues=queues))
        state_bytes = sum(layer.slot_bytes for layer in self.costs.layers)
        doubtful = None
        if state_bytes and not all(stage.device.is_gpu for stage in layout):
            doubtful = max(DOUBTFUL_STATE_BYTES // state_bytes, LEAST_DOUBTFUL_SNAPSHOTS)
        limits, spare_pages = self._sizer.limits(sizes), self._sizer.spare_pages(sizes)
        shared, speculation = sizes.shared_step_tokens, self.settings.speculation
        sized = limits, spare_pages, shared, doubtful
        return ReplicaPlan(tuple(stages), *sized, speculation, self.settings.projector)

    def _widenings(self) -> Iterator[str]:
        for widening in self.costs.widened:
            yield (
                f"{widening.type} has no kernel, so {widening.tensors} tensor(s) are widened to "
                f"F16 as they load, which takes {spell_bytes(widening.extra_bytes)} more memory."
            )

    def _fits_well(self, nodes: Sequence[Inventory], **changes: Any) -> bool:
        """Whether it fits, and without a CPU stage where the GPU's stage could take its layers."""
        changed = Planner(replace(self.settings, **changes), self.costs)
        try:
            return not (changed._fit(nodes).mixed and changed._may_join(nodes))
        except PlacementError:
            return False


def _short(needed: Counter[Memory], card_margin: int = 0) -> Memory | None:
    for memory, count in needed.items():
        if count + (0 if memory.system else card_margin) > memory.free_bytes:
            return memory
    return None
