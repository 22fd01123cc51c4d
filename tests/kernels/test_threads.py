import os

import pytest

from shardline.kernels.cpu.threads import available_threads

SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (
            {SIBLINGS.format(i): f"{i % 4},{i % 4 + 4}" for i in range(8)},
            4,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "300000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "600000 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/x",
                V1 + "quota_us": "200000",
                V1 + "period_us": "100000",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/",
                V1 + "quota_us": "-1",
                V1 + "period_us": "100000",
            },
            8,
        ),
    ],
    ids=["affinity", "hyperthreads", "no_quota", "quota", "half_a_core", "parent", "v1", "v1_none"],
)
def test_available_threads(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_threads(tmp_path) == expected
