"""Chooses the devices of each replica, from the flags or else by free memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice

from shardline.engine.placement.devices import Device, Memory, list_devices, main_gpu, named_gpu
from shardline.engine.placement.errors import PlacementError, spell_bytes
from shardline.engine.placement.footprint import Assignment, Layout
from shardline.engine.placement.offload import Offload
from shardline.engine.placement.sizing import Sizer
from shardline.engine.placement.spill import least_spill
from shardline.engine.placement.split import balanced_split, proportional_split
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.names import CPU

# Free memory is compared in steps of this size, so that like GPUs are taken in their order.
_FREE_STEP = 512 << 20
_ANY_OVERDRAFT = -(1 << 60)  # as a margin, it leaves only `-ot` to restrict a split


class LayoutChooser:
    """One attempt at one set of flags. What the user should know collects in `notes`."""

    def __init__(self, sizer: Sizer, nodes: Sequence[Inventory], offload: Offload) -> None:
        self.notes: list[str] = []
        self._sizer = sizer
        self._settings = settings = sizer.settings
        self._footprint = sizer.footprint(sizer.least(), offload)
        self._cpus, self._gpus = list_devices(nodes)
        self._num_layers = len(sizer.costs.layers)
        self._units = range(self._num_layers + 1)
        cut = settings.host_layers(self._num_layers)
        if not offload.joined and self._footprint.last_cut < cut < self._num_layers:
            raise PlacementError(
                f"-ngl would part layers {self._footprint.last_cut}-{self._num_layers - 1}, which "
                f"share their caches. Give at least {len(self._units) - self._footprint.last_cut}."
            )
        self._cpu_units, self._gpu_units = self._units[: cut - offload.joined], self._units[cut:]

    def choose(self) -> list[Layout]:
        """One layout for each replica. Where nothing fits, it is the nearest miss."""
        settings = self._settings
        names = settings.devices
        if settings.needs_gpus:
            self._check_override_devices()
        if not settings.needs_gpus:
            names = tuple(name for name in names if name == CPU)
            if len(names) < 2:
                return self._on_cpus()
        elif settings.single_gpu is not None and names:
            names = (self._main_gpu([self._gpu(name) for name in names if name != CPU]).name,)
        elif settings.single_gpu is None and settings.tensor_split and not names:
            names = tuple(gpu.name for gpu in self._gpus)
        if not names:
            return self._automatic()
        cpus = cycle(self._cpus)  # CPU stages are dealt to the nodes in turn
        return [
            self._named([next(cpus) if name == CPU else self._gpu(name) for name in names])
            for _ in range(settings.replicas or 1)
        ]

    # Devices that the flags name

    def _named(self, devices: Sequence[Device]) -> Layout:
        gpus = [device for device in devices if device.is_gpu]
        shares = self._settings.tensor_split if self._settings.single_gpu is None else ()
        if self._settings.gpu_layers is None or not gpus:
            return self._split(devices, self._units, shares)
        cpus = [device for device in devices if not device.is_gpu]
        if list(devices) != cpus + gpus:
            raise PlacementError("-ngl puts the last layers on GPUs, so -dev must list CPU first.")
        front = self._split(cpus, self._cpu_units) if cpus else self._front(gpus[0])
        return front + self._split(gpus, self._gpu_units, shares)

    def _gpu(self, name: str) -> Device:
        return named_gpu(self._gpus, name)

    def _check_override_devices(self) -> None:
        known = [gpu.name for gpu in self._gpus]
        for matrix, name in self._footprint.offload.cards.items():
            if name not in known:
                raise PlacementError(
                    f"-ot cannot put {matrix} on {name}: there is no such GPU. "
                    f"GPUs found: {', '.join(known) or 'none'}."
                )

    def _main_gpu(self, gpus: Sequence[Device]) -> Device:
        return main_gpu(gpus, self._settings.single_gpu or 0)

    def _split(
        self, devices: Sequence[Device], units: range, shares: Sequence[float] = ()
    ) -> Layout:
        """Use these devices, whether or not they have room."""
        if not units:
            return ()
        if shares:
            if any(shares[len(devices) :]):
                raise PlacementError(f"-ts has {len(shares)} shares for {len(devices)} device(s).")
            layout = proportional_split(self._footprint, devices, shares, units)
        else:
            layers = min(units.stop, self._footprint.last_cut + 1) - units.start
            if len(devices) > layers and self._settings.gpu_layers is None:
                joined = self._num_layers - self._footprint.last_cut
                why = f" The last {joined} share their caches, and count as one." * (joined > 1)
                raise PlacementError(
                    f"{len(devices)} stages are too many for {layers} layers.{why}"
                )
            margins = (self._settings.margin_bytes, 0, _ANY_OVERDRAFT, None)
            used = devices[: max(layers, 1)]
            splits = (balanced_split(self._footprint, used, units, margin) for margin in margins)
            layout = next(filter(None, splits))
        for stage in layout:
            if stage.device.problem:
                raise PlacementError(
                    f"{stage.device.label} cannot be used: {stage.device.problem}."
                )
        return layout

    # Devices chosen by free memory

    def _automatic(self) -> list[Layout]:
        settings = self._settings
        gpus = self._gpus
        if gpus and settings.single_gpu is not None:
            gpus = [self._main_gpu(gpus)]
        usable = [gpu for gpu in gpus if not gpu.problem]
        roomy = [gpu for gpu in usable if not self._too_full(gpu)]
        may_spill = settings.check_memory and not settings.gpu_only and not settings.gpu_layers
        candidates = roomy if may_spill else roomy or usable
        self.notes += [
            f"Skipping {gpu.label}: {gpu.problem or self._too_full(gpu)}."
            for gpu in gpus
            if gpu not in candidates
        ]
        if not candidates:
            if settings.gpu_only:
                reasons = " ".join(self.notes) or "None was found."
                raise PlacementError(f"-dev gpu needs a usable GPU. {reasons}")
            if gpus or settings.gpu_layers or settings.tensor_split:
                self.notes.append("No GPU is usable, so the model runs on the CPU.")
            return self._on_cpus()

        layouts = list(islice(self._separate_pipelines(candidates), settings.replicas))
        if settings.replicas is None:
            layouts = self._within_hosts(layouts)
        if not layouts:
            layouts = self._spill(candidates) if may_spill else [self._named(candidates)]
        if len(layouts) < (settings.replicas or 0):
            self.notes.append(
                f"There are too few GPUs for {settings.replicas} replicas: they share."
            )
        return list(islice(cycle(layouts), settings.replicas or len(layouts)))

    def _too_full(self, gpu: Device) -> str | None:
        layer = Assignment(
            gpu, range(self._num_layers - 1, self._num_layers), first=False, last=False
        )
        needed = self._footprint.held_bytes(layer) + self._settings.margin_bytes
        if needed <= gpu.memory.free_bytes:
            return None
        return (
            f"it has {spell_bytes(gpu.memory.free_bytes)} free, "
            f"and one layer with scratch and margin needs {spell_bytes(needed)}"
        )

    def _separate_pipelines(self, gpus: Sequence[Device]) -> Iterator[Layout]:
        """Pipelines that share no GPU, each over as few as will hold it."""
        while layout := next(self._fits(_groups(gpus), self._gpu_units), None):
            yield self._front(layout[0].device) + layout
            gpus = [gpu for gpu in gpus if all(stage.device != gpu for stage in layout)]

    def _within_hosts(self, layouts: Sequence[Layout]) -> list[Layout]:
        """The first, and the others that host memory has room for: each has its own copy."""
        kept: list[Layout] = []
        held: Counter[Memory] = Counter()
        for layout in layouts:
            more = held + self._footprint.by_memory(layout)
            if not kept or all(size <= memory.free_bytes for memory, size in more.items()):
                kept.append(layout)
                held = more
        return kept

    def _spill(self, gpus: Sequence[Device]) -> list[Layout]:
        """Each replica's GPUs keep all the layers, if host memory holds what they cannot."""
        replicas = self._settings.replicas or 1
        hands = [gpus[first::replicas] for first in range(min(replicas, len(gpus)))]
        copies = -(-replicas // len(hands))
        layouts = [
            least_spill(self._sizer, self._footprint.offload, _groups(hand), copies)
            for hand in hands
        ]
        if not all(layouts):
            return [self._spill_layers(gpus)]
        self.notes.append(
            "The model does not fit in GPU memory, so part of it stays in host memory, "
            "where the CPU computes replies with it."
        )
        return layouts

    def _spill_layers(self, gpus: Sequence[Device]) -> Layout:
        """As few bytes as possible on the CPUs of any nodes, which take the first layers."""
        for count in range(1, len(self._cpus) + 1):
            groups = (self._cpus_near(group[0])[:count] + group for group in _groups(gpus))
            if layout := min(self._fits(groups, self._units), key=_cpu_layers, default=None):
                self.notes.append(
                    f"The model does not fit in GPU memory, so {_cpu_layers(layout)} of its "
                    f"{self._num_layers} layers run on the CPU, which is much slower."
                )
                return layout
        if self._footprint.offload.cards:
            return self._named(gpus)
        self.notes.append("No share of the model fits in GPU memory, so it runs on the CPU.")
        return self._fewest_cpus(self._cpus, self._units)

    def _on_cpus(self) -> list[Layout]:
        firsts = islice(cycle(self._cpus), self._settings.replicas or 1)
        return [self._fewest_cpus(self._cpus_near(first), self._units) for first in firsts]

    def _front(self, gpu: Device) -> Layout:
        """The layers that `-ngl` leaves to the CPU."""
        return self._fewest_cpus(self._cpus_near(gpu), self._cpu_units) if self._cpu_units else ()

    def _fewest_cpus(self, cpus: Sequence[Device], units: range) -> Layout:
        groups = (cpus[:count] for count in range(1, len(cpus) + 1))
        fit = next(self._fits(groups, units), None)
        return fit or self._split(cpus[: self._footprint.last_cut + 1], units)

    def _cpus_near(self, device: Device) -> list[Device]:
        return sorted(self._cpus, key=lambda cpu: cpu.node is not device.node)

    def _fits(self, groups: Iterable[Sequence[Device]], units: range) -> Iterator[Layout]:
        """A split over each group that holds the units with the margin to spare."""
        margin = self._settings.margin_bytes
        return filter(None, (balanced_split(self._footprint, g, units, margin) for g in groups))


def _groups(gpus: Sequence[Device]) -> Iterator[list[Device]]:
    """The freest GPUs, in groups of growing size: those of each node, then those of all nodes."""
    freest = sorted(gpus, key=lambda gpu: -(gpu.memory.free_bytes // _FREE_STEP))
    nodes = dict.fromkeys(gpu.node.node for gpu in freest)
    sources = [[gpu for gpu in freest if gpu.node.node == node] for node in nodes]
    if len(nodes) > 1:
        sources.append(freest)
    for size in range(1, len(gpus) + 1):
        for source in sources:
            if len(source) >= size:
                yield sorted(source[:size], key=gpus.index)


def _cpu_layers(layout: Layout) -> int:
    return sum(len(stage.layers) for stage in layout if not stage.device.is_gpu)
