"""The memory that a range of layers takes on a device, and beside it on the host."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from operator import add

from shardline.engine.placement.devices import Device, Memory
from shardline.engine.placement.offload import Offload
from shardline.kernels.batch import Limits
from shardline.kernels.caches import CacheSizes
from shardline.kernels.dry import Dry, DryCpu, DryGpu
from shardline.model.costs import ModelCosts
from shardline.model.dry_run import Held
from shardline.model.host import HEAD, NO_SHARE, TABLE, HostShare
from shardline.model.projector import Projector, tower_bytes


@dataclass(frozen=True)
class Assignment:
    """What one stage would hold, and where."""

    device: Device
    layers: range
    first: bool  # holds the token table
    last: bool  # holds the output head
    host: HostShare = NO_SHARE  # of the whole model


Layout = tuple[Assignment, ...]


class Footprint:
    """Answers in constant time, as the search for a split asks about every range."""

    def __init__(
        self,
        costs: ModelCosts,
        limits: Limits,
        threads: int | None = None,
        offload: Offload | None = None,
        projector: Projector | None = None,
    ) -> None:
        """`threads` are those of each CPU stage, if not all of its node's."""
        self._costs, self._limits, self._threads = costs, limits, threads
        self.offload = offload or Offload()
        self._projector = projector
        self.last_cut = costs.config.last_cut
        self._read = _sums(layer.read_bytes for layer in costs.layers)
        self._held, self._other = cache(self._held_sums), cache(self._other_bytes)
        self._moved, self._hybrid = cache(self._moved_sums), cache(self._hybrid_bytes)
        self._caches = cache(self._cache_sums)

    @property
    def num_layers(self) -> int:
        return len(self._costs.layers)

    def stage(self, device: Device, start: int, stop: int) -> Assignment:
        """The one that holds these units."""
        start = 0 if start <= self.offload.joined else start
        host = NO_SHARE if device.memory.system else self.offload.host
        layers = range(start, min(stop, self.num_layers))
        return Assignment(device, layers, start == 0, stop > self.num_layers, host)

    def held_bytes(self, stage: Assignment) -> int:
        """Weights, caches when full, and scratch."""
        device, held = stage.device, self._layer_bytes(stage) + self._padding_bytes(stage)
        held += self.picture_bytes(stage).card
        if self.uses_cpu(stage) and device.is_gpu:
            return held + self._hybrid(stage.host, stage.first, stage.last).card
        threads = self._threads or device.node.threads
        return held + self._other(device.is_gpu, threads, stage.first, stage.last)

    def page_bytes(self, stage: Assignment) -> int:
        sizes = self._cache_sizes(stage)
        return sizes.page + sizes.padding(self._limits)

    def host_bytes(self, stage: Assignment) -> int:
        """What a GPU's stage holds in system memory."""
        pictures = self.picture_bytes(stage).host
        if not stage.host:
            return pictures
        other = self._hybrid(stage.host, stage.first, stage.last) if self.uses_cpu(stage) else None
        moved = _between(self._moved(stage.host).host, stage.layers)
        return pictures + moved + (other.host if other else 0)

    def picture_bytes(self, stage: Assignment) -> Held:
        """The tower, the rows that are kept, and a step's copy of them. A CPU is its own card."""
        if not (stage.first and (projector := self._projector)):
            return Held(0, 0)
        row_bytes = 4 * projector.parts * self._costs.config.hidden
        rows = row_bytes * (projector.held_rows + self._limits.step_tokens)
        if stage.device.is_gpu and projector.offload:
            return Held(tower_bytes(projector, DryGpu()), rows)
        both = rows + tower_bytes(projector, DryCpu(self._threads or stage.device.node.threads))
        return Held(0, both) if stage.device.is_gpu else Held(both, 0)

    def has_team(self, stage: Assignment) -> bool:
        """Whether any of its work is the CPU's."""
        has_tower = stage.first and self._projector and not self._projector.offload
        return bool(has_tower) or self.uses_cpu(stage)

    def uses_cpu(self, stage: Assignment) -> bool:
        if not (stage.device.is_gpu and stage.host):
            return not stage.device.is_gpu
        return bool(self._ends(stage) or _between(self._moved(stage.host).count, stage.layers))

    def own_share(self, stage: Assignment) -> HostShare:
        """The part of `stage.host` that is this stage's."""
        names = {name for layer in stage.layers for name in self._costs.layers[layer].matrices}
        return replace(stage.host, matrices=stage.host.matrices & names | self._ends(stage))

    def stray(self, stage: Assignment) -> str | None:
        """A matrix of the stage that `-ot` wants on another device."""
        last = self.num_layers + 1 if stage.last else stage.layers.stop
        for (unit, device), name in self._named_cards.items():
            if stage.layers.start - stage.first <= unit < last and device != stage.device.name:
                return name
        return None

    def least_bytes(self, units: range, devices: Iterable[Device]) -> int:
        """A lower bound on what these layers take, however they are split."""
        return min(self._layer_bytes(self.stage(d, units.start, units.stop)) for d in devices)

    def load(self, stage: Assignment) -> int:
        """What stages should have equal shares of. That is the weights read for one token, which a
        stage's time follows. But once some are on the host, only room on the cards matters.

        A prompt's tokens skip the head, and cost a CPU about as much as a batch's generated ones.
        So there the head counts a third, as for prompts twice as long as their replies.
        """
        if stage.host.matrices:
            return self.held_bytes(stage)
        head = self._costs.head.read_bytes * stage.last
        return _between(self._read, stage.layers) + (head if stage.device.is_gpu else head // 3)

    def by_memory(self, layout: Layout) -> Counter[Memory]:
        held: Counter[Memory] = Counter()
        for stage in layout:
            held[stage.device.memory] += self.held_bytes(stage)
            if beside := self.host_bytes(stage):
                held[stage.device.system_memory] += beside
        return held

    def _layer_bytes(self, stage: Assignment) -> int:
        moved = _between(self._moved(stage.host).card, stage.layers) if stage.host else 0
        return _between(self._held(stage.device.is_gpu), stage.layers) - moved

    def _cache_sizes(self, stage: Assignment) -> CacheSizes:
        pages, slots = self._caches(stage.device.is_gpu)
        page, slot = _between(pages, stage.layers), _between(slots, stage.layers)
        block = self._costs.dry_run.block_sizes(_dry(stage.device.is_gpu), self._limits.kv_type)
        return CacheSizes(page + block.page * stage.last, slot + block.slot * stage.last)

    def _padding_bytes(self, stage: Assignment) -> int:
        """For a stage with more than its share of the state, which its pages must hold."""
        if not self._limits.snapshot_pages:
            return 0
        size = self._limits.pages * self._cache_sizes(stage).padding(self._limits)
        return size and self._costs.dry_run.allocation_bytes(_dry(stage.device.is_gpu), size)

    def _ends(self, stage: Assignment) -> frozenset[str]:
        """Those of the table and the head that the stage keeps on the host."""
        follows_head = stage.last and self._costs.tied
        own = [TABLE] * (stage.first and not follows_head) + [HEAD] * stage.last
        return stage.host.matrices.intersection(own)

    @cached_property
    def _named_cards(self) -> dict[tuple[int, str], str]:
        """For each unit and GPU that `-ot` pairs, one of the matrices. The table is unit -1."""
        units = {name: i for i, layer in enumerate(self._costs.layers) for name in layer.matrices}
        units |= {TABLE: -1, HEAD: self.num_layers}
        return {(units[name], device): name for name, device in self.offload.cards.items()}

    def _held_sums(self, gpu: bool) -> list[int]:
        dry, run = _dry(gpu), self._costs.dry_run
        return _sums(map(add, run.weight_bytes(dry), run.cache_bytes(dry, self._limits)))

    def _cache_sums(self, gpu: bool) -> tuple[list[int], list[int]]:
        sizes = self._costs.dry_run.cache_sizes(_dry(gpu), self._limits.kv_type)
        return _sums(size.page for size in sizes), _sums(size.slot for size in sizes)

    def _moved_sums(self, host: HostShare) -> "_Moved":
        dry, run = DryGpu(), self._costs.dry_run
        caches = run.cache_bytes(dry, self._limits)[: host.cached_layers]
        caches += [0] * (self.num_layers - len(caches))
        card, beside = zip(*run.moved_bytes(dry, host), strict=True)
        left, taken = (_sums(map(add, sizes, caches)) for sizes in (card, beside))
        return _Moved(left, taken, _sums(map(bool, card)))

    def _other_bytes(self, gpu: bool, threads: int, first: bool, last: bool) -> int:
        return self._costs.dry_run.other_bytes(_dry(gpu, threads), self._limits, first, last)

    def _hybrid_bytes(self, host: HostShare, first: bool, last: bool) -> Held:
        return self._costs.dry_run.hybrid_bytes(DryGpu(), self._limits, first, last, host)


@dataclass(frozen=True)
class _Moved:
    """Running sums over the layers."""

    card: list[int]  # bytes that leave it
    host: list[int]  # bytes that they take there
    count: list[int]  # layers with a matrix on the host


def _dry(gpu: bool, threads: int = 1) -> Dry:
    return DryGpu() if gpu else DryCpu(threads)


def _sums(values: Iterable[int]) -> list[int]:
    return list(accumulate(values, initial=0))


def _between(sums: list[int], layers: range) -> int:
    return sums[layers.stop] - sums[layers.start]
