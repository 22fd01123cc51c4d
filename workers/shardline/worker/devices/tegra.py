"""Tells a Jetson from other machines. Containers hide some signals, so any one is enough."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_MARKER_FILES = ("etc/nv_tegra_release", "dev/nvmap", "dev/nvgpu")
_NVML_NAMES = ("(nvgpu)", "NVIDIA Thor")


def tegra_signal(gpu_names: Iterable[str] = (), root: Path = Path("/")) -> str | None:
    """The first sign that this is a Jetson, in words, or None."""
    for marker in _MARKER_FILES:
        if (root / marker).exists():
            return f"/{marker} exists"
    # `soc_id` is no signal: Grace servers share its prefix.
    for family in sorted(root.glob("sys/devices/soc*/family")):
        if _read(family).lower().startswith(b"tegra"):
            return f"/{family.relative_to(root)} names Tegra"
    if b"nvidia,tegra" in _read(root / "proc/device-tree/compatible"):
        return "/proc/device-tree/compatible names Tegra"
    for name in gpu_names:
        if any(part in name for part in _NVML_NAMES):
            return f"its GPU is {name}"
    return None


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
