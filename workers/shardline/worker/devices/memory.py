"""How much system memory this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

# Per cgroup version: the folder, its limit and usage files, and the prefix of memory.stat's keys.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def system_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Total and available bytes, within a container's limit. File cache counts as available."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for folder, limit_file, usage_file, prefix in _CGROUPS:
        group = root / folder
        with suppress(OSError, ValueError):  # no such cgroup, or its limit is "max"
            limit = int((group / limit_file).read_text())
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            cache = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            used = int((group / usage_file).read_text()) - cache
            total, available = min(total, limit), min(available, limit - used)
    return total, available
