"""How much system memory this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By controller, which version 2 leaves empty: the files of the limits, that of the usage, and the
# prefix of memory.stat's keys. Past memory.high nothing is killed, but everything crawls.
_CGROUPS = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def system_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available bytes, within every cgroup limit. File cache counts as available."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for controller, (limit_files, usage_file, prefix) in _CGROUPS.items():
        for group in _groups(root, controller):
            limits = [_read(group / file).strip() for file in limit_files]
            for limit in map(int, filter(str.isdecimal, limits)):
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                cache = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                used = int(_read(group / usage_file) or 0) - cache
                total, available = min(total, limit), min(available, max(limit - used, 0))
    return total, available


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and each one above it. In a container, only the top may exist."""
    group = Path()
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(name.lstrip("/"))
    return (root / "sys/fs/cgroup" / controller / level for level in (group, *group.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text()
    return ""
