"""The conformance set's `check_images.py`, against a real server.

On CPUs the workers are threads. CONFORMANCE=all tries every placement, all on Ray.
"""

import runpy
from itertools import product

import pytest

from tests.conformance.test_conformance import EVERYTHING, PLACEMENTS
from tests.support import threaded
from tests.support.server import SHARDLINE, Server

LIMIT = 0.002
PAIRS = ("qwen3vlmoe", "qwen35", "gemma3")
LAYOUTS = PLACEMENTS | {"gpu-with-the-tower-beside": ("-dev", "CUDA0", "--no-mmproj-offload")}
USUAL = [
    *product(PAIRS, ("cpu", "two-cpus", "gpu", "two-gpu-stages-nccl")),
    ("gemma3", "portable-gpu"),
    *product(
        ["qwen3vlmoe"],
        ("two-gpu-stages", "cpu-then-gpu", "gpu-without-experts", "gpu-with-the-tower-beside"),
    ),
]


@pytest.mark.parametrize(
    ("pair", "placement"),
    [
        pytest.param(*case, marks=[pytest.mark.gpu] * ("gpu" in case[1]))
        for case in (product(PAIRS, LAYOUTS) if EVERYTHING else USUAL)
    ],
)
def test_pictures(shared, pair, placement, record_property):
    check = runpy.run_path(str(shared / "conformance" / "check_images.py"))["check"]
    folder = shared / "conformance" / "images"
    files = "-m", folder / f"{pair}-f16.gguf", "--mmproj", folder / f"mmproj-{pair}-f16.gguf"
    flags = *files, "-c", "2048", "-np", "4", "-t", "1", *LAYOUTS[placement]
    env = {"SHARDLINE_CUDA_PORTABLE": str(int(placement == "portable-gpu"))}
    command = SHARDLINE if EVERYTHING or "gpu" in placement else threaded.COMMAND
    with Server(*flags, env=env, command=command) as server:
        figures = check(server.port, folder / f"{pair}.npz")
    worst = max(value for mode in figures.values() for value in mode.values())
    record_property("kl", worst)
    assert worst <= LIMIT, figures
