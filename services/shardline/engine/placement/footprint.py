"""The memory that a range of layers takes on a device."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import add

from shardline.engine.placement.devices import Device, Memory
from shardline.kernels.batch import Limits
from shardline.kernels.dry import Dry, DryCpu, DryGpu
from shardline.model.costs import ModelCosts


@dataclass(frozen=True)
class Assignment:
    """What one stage would hold, and where."""

    device: Device
    layers: range
    first: bool  # holds the token table
    last: bool  # holds the output head


Layout = tuple[Assignment, ...]


class Footprint:
    """Answers in constant time, as the search for a split asks about every range."""

    def __init__(self, costs: ModelCosts, limits: Limits, threads: int | None = None) -> None:
        """`threads` are those of each CPU stage, if not all of its node's."""
        self._costs, self._limits, self._threads = costs, limits, threads
        self._read = _sums(layer.read_bytes for layer in costs.layers)
        self._held, self._other = cache(self._held_sums), cache(self._other_bytes)

    @property
    def num_layers(self) -> int:
        return len(self._costs.layers)

    def held_bytes(self, stage: Assignment) -> int:
        """Weights, caches when full, and scratch."""
        gpu, layers = stage.device.is_gpu, stage.layers
        other = self._other(
            gpu, self._threads or stage.device.node.threads, stage.first, stage.last
        )
        return self._held(gpu)[layers.stop] - self._held(gpu)[layers.start] + other

    def least_bytes(self, units: range, devices: Iterable[Device]) -> int:
        """A lower bound on what these layers take, however they are split."""
        stop = min(units.stop, self.num_layers)
        sums = (self._held(device.is_gpu) for device in devices)
        return min(held[stop] - held[units.start] for held in sums)

    def read_bytes(self, stage: Assignment) -> int:
        """The weights read for one token, which is what a stage's time follows.

        A prompt's tokens skip the head, and cost a CPU about as much as a batch's generated ones.
        So there the head counts a third, as for prompts twice as long as their replies.
        """
        layers = self._read[stage.layers.stop] - self._read[stage.layers.start]
        head = self._costs.head.read_bytes * stage.last
        return layers + (head if stage.device.is_gpu else head // 3)

    def by_memory(self, layout: Layout) -> Counter[Memory]:
        held: Counter[Memory] = Counter()
        for stage in layout:
            held[stage.device.memory] += self.held_bytes(stage)
        return held

    def _held_sums(self, gpu: bool) -> list[int]:
        dry, run = _dry(gpu), self._costs.dry_run
        return _sums(map(add, run.weight_bytes(dry), run.cache_bytes(dry, self._limits)))

    def _other_bytes(self, gpu: bool, threads: int, first: bool, last: bool) -> int:
        return self._costs.dry_run.other_bytes(_dry(gpu, threads), self._limits, first, last)


def _dry(gpu: bool, threads: int = 1) -> Dry:
    return DryGpu() if gpu else DryCpu(threads)


def _sums(values: Iterable[int]) -> list[int]:
    return list(accumulate(values, initial=0))
