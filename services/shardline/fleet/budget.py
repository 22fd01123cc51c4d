"""One memory plan for all models: what each has been promised, and where a further one fits."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TypeVar

from shardline.engine.placement.errors import PlacementError
from shardline.engine.plan import Plan
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.names import CPU

Holder = TypeVar("Holder", bound=Hashable)
# Takes the nodes, and the share of spare memory that automatic sizes may spend.
Place = Callable[[Sequence[Inventory], float], Plan]
_Memory = tuple[str | None, str]  # a node, and a card or CPU

# A model gives up context for the sake of others only down to this.
FAIR_CONTEXT = 32768


class Budget:
    """A plan counts in full from the start, though a measurement shows only what is in use."""

    def __init__(self, margin_bytes: int) -> None:
        self._margin_bytes = margin_bytes  # left free on a card that models share
        self._unused: dict[_Memory, int] = {}  # free bytes, when last no model was there

    def fit(
        self,
        place: Place,
        nodes: Sequence[Inventory],
        held: Mapping[Holder, Plan],
        leaving: Sequence[Holder],
        places: int,
    ) -> Plan | list[Holder]:
        """The new model's plan, or else those that must leave first, with `leaving` among them.

        `held` is in the order of leaving. `places` is how many models, this one included, may yet
        come. Raises `PlacementError` if it would not fit even alone.
        """
        used = _promised(held.values(), nodes)
        self._unused |= {memory: free for memory, free in _free(nodes) if memory not in used}

        @cache
        def plan(staying: frozenset[Holder], share: float = 1.0) -> Plan:
            return place(self._left(nodes, used, [held[each] for each in staying]), share)

        def fits(staying: frozenset[Holder], share: float = 1.0) -> bool:
            with suppress(PlacementError):
                return _is_as_good(plan(staying, share), alone)
            return False

        alone = plan(frozenset())
        staying = frozenset(held) - set(leaving)
        evicted = []
        for holder in [each for each in held if each in staying]:
            if fits(staying):
                break
            staying -= {holder}
            evicted.append(holder)
        for holder in evicted[-2::-1]:  # An earlier one may be on another card, or too small.
            if fits(staying | {holder}):
                staying |= {holder}
                evicted.remove(holder)
        if leaving or evicted:
            return [*leaving, *evicted]
        share = 1 / places
        while share < 1 and not fits(staying, share):
            share *= 2
        return plan(staying, min(share, 1.0))

    def _left(
        self, nodes: Sequence[Inventory], used: Counter[_Memory], staying: Sequence[Plan]
    ) -> list[Inventory]:
        """The nodes as they would be with only these models on them."""
        kept = _promised(staying, nodes)

        def left(memory: _Memory, measured: int) -> int:
            freed = measured + used[memory] - kept[memory]
            unused = self._unused.get(memory, freed)
            if memory not in kept:
                return unused
            margin = 0 if memory[1] == CPU else self._margin_bytes
            return max(min(freed, unused - kept[memory]) - margin, 0)

        return [
            replace(
                node,
                available_bytes=left((node.node, CPU), node.available_bytes),
                gpus=tuple(
                    gpu
                    if gpu.free_bytes is None
                    else replace(gpu, free_bytes=left((node.node, gpu.device), gpu.free_bytes))
                    for gpu in node.gpus
                ),
            )
            for node in nodes
        ]


def _free(nodes: Sequence[Inventory]) -> Iterable[tuple[_Memory, int]]:
    for node in nodes:
        yield (node.node, CPU), node.available_bytes
        for gpu in node.gpus:
            if gpu.free_bytes is not None:
                yield (node.node, gpu.device), gpu.free_bytes


def _promised(plans: Iterable[Plan], nodes: Sequence[Inventory]) -> Counter[_Memory]:
    integrated = {(node.node, gpu.device) for node in nodes for gpu in node.gpus if gpu.integrated}
    promised: Counter[_Memory] = Counter()
    for stage in (stage for plan in plans for each in plan.replicas for stage in each.stages):
        own, system = (stage.node, stage.device), (stage.node, CPU)
        promised[system if own in integrated else own] += stage.memory_bytes
        promised[system] += stage.host_bytes + stage.tier_bytes
    return promised


def _is_as_good(plan: Plan, alone: Plan) -> bool:
    """Neighbours may cost a model cache, but never its place on a GPU, nor its projector."""
    spills = any(a > b for a, b in zip(_on_host(plan), _on_host(alone), strict=True))
    is_blinded = alone.replicas[0].projector and not plan.replicas[0].projector
    return not (spills or is_blinded) and plan.context >= min(alone.context, FAIR_CONTEXT)


def _on_host(plan: Plan) -> tuple[int, int]:
    """Layers, and matrices of GPU stages."""
    stages = plan.replicas[0].stages
    layers = sum(len(stage.layers) for stage in stages if stage.device == CPU)
    return layers, sum(len(stage.host.matrices) for stage in stages)
