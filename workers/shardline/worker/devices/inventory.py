"""One machine's devices and memory, as placement sees them."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from shardline.kernels.cpu.threads import available_threads
from shardline.worker.devices import launch_queues
from shardline.worker.devices.gpus import Gpu, list_gpus, visible_gpus
from shardline.worker.devices.memory import system_memory
from shardline.worker.devices.tegra import tegra_signal


@dataclass(frozen=True)
class Inventory:
    host: str
    threads: int
    total_bytes: int
    available_bytes: int
    gpus: tuple[Gpu, ...] = ()
    tegra: str | None = None  # the sign that this is a Jetson
    launch_queues: str | None = None  # the operator's own CUDA_SCALE_LAUNCH_QUEUES
    node: str | None = None  # Ray's node id, which the cluster fills in; None is this machine
    projector_problem: str | None = None  # what a cluster finds wrong with this node's copy


def take_inventory(with_gpus: bool, root: Path = Path("/")) -> Inventory:
    """Without `with_gpus`, no NVIDIA library or device file is touched."""
    gpus, tegra = [], None
    if with_gpus:
        gpus = visible_gpus(list_gpus(root), os.environ.get("CUDA_VISIBLE_DEVICES"))
        tegra = tegra_signal([gpu.name for gpu in gpus], root)
    total, available = system_memory(root)
    return Inventory(
        host=socket.gethostname(),
        threads=available_threads(),
        total_bytes=total,
        available_bytes=available,
        gpus=tuple(gpus),
        tegra=tegra,
        launch_queues=os.environ.get(launch_queues.VARIABLE),
    )
