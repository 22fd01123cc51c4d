"""The devices of all nodes, each with the memory that it draws on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardline.engine.placement.errors import PlacementError
from shardline.worker.devices.gpus import Gpu
from shardline.worker.devices.inventory import Inventory
from shardline.worker.devices.names import CPU


@dataclass(frozen=True)
class Memory:
    """A GPU's own memory, or a node's system memory, which CPUs and integrated GPUs share."""

    node: str | None
    label: str
    free_bytes: int
    system: bool


@dataclass(frozen=True)
class Device:
    name: str  # as in `-dev`, which numbers GPUs through the whole cluster
    label: str  # for messages
    memory: Memory
    node: Inventory = field(compare=False)
    gpu: Gpu | None = field(default=None, compare=False)

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def system_memory(self) -> Memory:
        return _system_memory(self.node)

    @property
    def problem(self) -> str | None:
        return self.gpu.problem if self.gpu else None


def list_devices(nodes: Sequence[Inventory]) -> tuple[list[Device], list[Device]]:
    """One CPU for each node, and all GPUs, in the order of the nodes."""
    cpus: list[Device] = []
    gpus: list[Device] = []
    for node in nodes:
        where, system = _where(node), _system_memory(node)
        cpus.append(Device(CPU, CPU + where, system, node))
        for gpu in node.gpus:
            name = f"CUDA{len(gpus)}"
            label = f"{name} ({gpu.name}{where})"
            own = (
                None if gpu.free_bytes is None else Memory(node.node, label, gpu.free_bytes, False)
            )
            gpus.append(Device(name, label, own or system, node, gpu))
    return cpus, gpus


def named_gpu(gpus: Sequence[Device], name: str) -> Device:
    for gpu in gpus:
        if gpu.name == name:
            return gpu
    found = ", ".join(gpu.label for gpu in gpus) or "none"
    raise PlacementError(f"There is no {name}. GPUs found: {found}. -dev none uses the CPU.")


def main_gpu(gpus: Sequence[Device], index: int) -> Device:
    if index >= len(gpus):
        raise PlacementError(f"-mg {index} is past the last GPU, which is {len(gpus) - 1}.")
    return gpus[index]


def _where(node: Inventory) -> str:
    return f" on {node.host}" if node.node else ""


def _system_memory(node: Inventory) -> Memory:
    return Memory(node.node, f"System memory{_where(node)}", node.available_bytes, system=True)
