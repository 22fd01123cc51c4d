"""How many cores this process may keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_threads(root: Path = Path("/")) -> int:
    """The physical cores in the affinity mask, capped by the tightest cgroup CPU quota."""
    # A thread more than the quota pays for would get the whole group throttled, so round down.
    return max(1, int(min([_cores(root), *_quotas(root)])))


def _cores(root: Path) -> int:
    """Hyperthreads share a core's vector units, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cpus = root / "sys/devices/system/cpu"
    return len(
        {
            _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu
            for cpu in os.sched_getaffinity(0)
        }
    )


def _quotas(root: Path) -> Iterator[float]:
    """The quota, in cores, of this process's cgroup and of each one above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            fields = [field for file in files for field in _read(folder / file).split()]
            if fields and fields[0] not in ("max", "-1"):
                yield int(fields[0]) / int(fields[1])


def _read(path: Path) -> str:
    return path.read_text() if path.exists() else ""
