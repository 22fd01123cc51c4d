"""Whether this machine's GPUs can be joined by NCCL, and over which network interface."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from shardline.worker.devices.tegra import tegra_signal

_INTERFACE = "NCCL_SOCKET_IFNAME"
_FAMILY = "NCCL_SOCKET_FAMILY"
_LIBRARY = "libnccl.so.2"


def nccl_problem(root: Path = Path("/")) -> str | None:
    """Why NCCL is no choice here."""
    if sign := tegra_signal(root=root):
        return f"it is on a Jetson: {sign}"
    if not any(Path(folder, "nvidia/nccl/lib", _LIBRARY).exists() for folder in sys.path):
        try:
            ctypes.CDLL(_LIBRARY)
        except OSError:
            return "NCCL is not installed"
    return None


def nccl_interface(ip: str) -> dict[str, str]:
    """The variables that keep NCCL to the network of `ip`, unless the operator has chosen one.

    Left alone, it takes InfiniBand or else the first interface, which other nodes may not reach.
    """
    given = _nccl_settings()
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if address.address.partition("%")[0] == ip and _INTERFACE not in given:
                # Without the equals sign, eth1 would also match eth10. A colon would start a port.
                ours = {_INTERFACE: f"={name.partition(':')[0]}", _FAMILY: address.family.name}
                return {key: value for key, value in ours.items() if key not in given}
    return {}


def _nccl_settings() -> set[str]:
    """The names of those that are set. A variable of ours would override NCCL's own files."""
    names = {name for name, value in os.environ.items() if value}
    for file in (os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf", "/etc/nccl.conf"):
        with suppress(OSError):
            text = Path(os.path.expanduser(file)).read_text(errors="replace")
            names.update(re.findall(r"(?m)^(\w+)=", text))
    return names
