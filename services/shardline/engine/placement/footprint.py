"""The memory that a range of layers takes on a device."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from shardline.engine.placement.devices import Device, Pool
from shardline.kernels.batch import Limits
from shardline.model.costs import Cost, ModelCosts


@dataclass(frozen=True)
class Stage:
    device: Device
    layers: range
    first: bool  # holds the embedding table
    last: bool  # holds the output head


Layout = tuple[Stage, ...]


class Footprint:
    """Answers in constant time, as the search for a split asks about every range."""

    def __init__(self, costs: ModelCosts, limits: Limits) -> None:
        self._costs = costs
        # Padding rows of a step have a page and a slot of their own.
        caches = [
            layer.page_bytes * (limits.pages + 1) + layer.slot_bytes * (limits.slots + 1)
            for layer in costs.layers
        ]
        self._held = {
            gpu: _sums(
                _weights(layer, gpu) + cache
                for layer, cache in zip(costs.layers, caches, strict=True)
            )
            for gpu in (False, True)
        }
        self._read = _sums(layer.read_bytes for layer in costs.layers)
        self._scratch = {
            (gpu, last): costs.scratch_bytes(limits, gpu, last)
            for gpu in (False, True)
            for last in (False, True)
        }

    @property
    def num_layers(self) -> int:
        return len(self._costs.layers)

    def held_bytes(self, stage: Stage) -> int:
        """Weights, caches when full, and scratch."""
        costs, gpu = self._costs, stage.device.is_gpu
        total = self._held[gpu][stage.layers.stop] - self._held[gpu][stage.layers.start]
        if stage.first and not (stage.last and costs.tied):
            total += _weights(costs.embedding, gpu)
        if stage.last:
            total += _weights(costs.head, gpu)
        return total + self._scratch[gpu, stage.last]

    def least_bytes(self, units: range) -> int:
        """A lower bound on what these layers take, however they are split."""
        stop = min(units.stop, self.num_layers)
        return min(held[stop] - held[units.start] for held in self._held.values())

    def read_bytes(self, stage: Stage) -> int:
        """The weights read for one token, which is what a stage's time follows.

        A prompt's tokens skip the head, and cost a CPU about as much as a batch's generated ones.
        So there the head counts a third, as for prompts twice as long as their replies.
        """
        layers = self._read[stage.layers.stop] - self._read[stage.layers.start]
        head = self._costs.head.read_bytes * stage.last
        return layers + (head if stage.device.is_gpu else head // 3)

    def by_pool(self, layout: Layout) -> Counter[Pool]:
        held: Counter[Pool] = Counter()
        for stage in layout:
            held[stage.device.pool] += self.held_bytes(stage)
        return held


def _weights(cost: Cost, gpu: bool) -> int:
    return cost.gpu_bytes if gpu else cost.cpu_bytes


def _sums(values: Iterable[int]) -> list[int]:
    return list(accumulate(values, initial=0))
