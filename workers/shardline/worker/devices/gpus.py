"""Lists GPUs through NVML, which creates no context, and numbers them as CUDA would."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

OLDEST_CAPABILITY = (8, 0)
UUID_PREFIX = "GPU-"  # CUDA_VISIBLE_DEVICES needs it, and a Jetson's NVML leaves it out
_NO_EXTRA = "the CUDA extra is not installed: add [cuda12] or [cuda13] to the install command"


@dataclass(frozen=True)
class Gpu:
    index: int  # the N of CUDAN
    name: str
    uuid: str | None = None
    capability: tuple[int, int] | None = None
    # Both are None on an integrated GPU, which draws on system memory.
    total_bytes: int | None = None
    free_bytes: int | None = None
    problem: str | None = None  # why no stage can run on it

    @property
    def device(self) -> str:
        return f"CUDA{self.index}"

    @property
    def integrated(self) -> bool:
        return self.free_bytes is None


def list_gpus(root: Path = Path("/")) -> list[Gpu]:
    """Every GPU, in PCI order. NVML is loaded only where a device file says that there is one."""
    count = _count_device_files(root)
    if count == 0:
        return []
    if find_spec("pynvml") is None:
        return _unusable(count, _NO_EXTRA)
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return _unusable(count, f"NVML does not start: {error}")
    try:
        return [_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def visible_gpus(gpus: Sequence[Gpu], variable: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES: indices or UUID prefixes, up to the first that names no GPU."""
    if variable is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, variable.split(",")):
        matches = [
            gpu
            for gpu in gpus
            if entry == str(gpu.index) or (entry.startswith(UUID_PREFIX) and _has_uuid(gpu, entry))
        ]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return [replace(gpu, index=index) for index, gpu in enumerate(chosen)]


def _has_uuid(gpu: Gpu, start: str) -> bool:
    uuid = gpu.uuid and gpu.uuid.removeprefix(UUID_PREFIX)
    return bool(uuid and uuid.startswith(start.removeprefix(UUID_PREFIX)))


def _count_device_files(root: Path) -> int:
    # A file keeps the host's minor number in a container, so only the count means anything.
    files = [path for path in root.glob("dev/nvidia*") if re.fullmatch(r"nvidia\d+", path.name)]
    # An Orin may have only nvgpu, and WSL has only dxg.
    return len(files) or int((root / "dev/nvgpu").exists() or (root / "dev/dxg").exists())


def _unusable(count: int, problem: str) -> list[Gpu]:
    return [Gpu(index, "NVIDIA GPU", problem=problem) for index in range(count)]


def _describe(nvml: Any, index: int) -> Gpu:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        name = nvml.nvmlDeviceGetName(handle)
        uuid = _if_supported(nvml, nvml.nvmlDeviceGetUUID, handle)
        capability = _if_supported(nvml, nvml.nvmlDeviceGetCudaComputeCapability, handle)
        memory = _if_supported(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    except nvml.NVMLError as error:
        return Gpu(index, "NVIDIA GPU", problem=f"NVML cannot read it: {error}")
    problem = None
    if capability and capability < OLDEST_CAPABILITY:
        problem = f"it is sm_{capability[0]}{capability[1]}, and sm_80 or newer is needed"
    total, free = (memory.total, memory.free) if memory else (None, None)
    return Gpu(index, name, uuid, capability, total, free, problem)


def _if_supported(nvml: Any, query: Any, handle: Any) -> Any:
    """A Jetson's NVML answers only some questions."""
    try:
        return query(handle)
    except nvml.NVMLError_NotSupported:
        return None
