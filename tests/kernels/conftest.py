"""The back ends under test: each CPU build that this processor runs, and CUDA."""

import os
from functools import partial
from pathlib import Path

import pytest

from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cpu.build import FOLDER
from shardline.kernels.cpu.library import Library, usable_instruction_sets
from tests.kernels.harness import Subject

# Another folder of libraries, such as a sanitized or cross-compiled build.
LIBRARIES = Path(os.environ.get("KERNEL_LIBRARIES", FOLDER))
CPU_BUILDS = usable_instruction_sets(LIBRARIES)


def cpu_subject(name, threads=2):
    make = partial(CpuBackend, threads=threads, library=Library(name, LIBRARIES))
    return Subject(make, quantized_error=0.012)


@pytest.fixture(params=[*CPU_BUILDS, pytest.param("cuda", marks=pytest.mark.gpu)])
def subject(request):
    if request.param != "cuda":
        return cpu_subject(request.param)
    from shardline.kernels.cuda.backend import CudaBackend

    return Subject(CudaBackend, quantized_error=0.012)


@pytest.fixture(params=CPU_BUILDS)
def cpu(request):
    """Makes a subject of one CPU build, with a given number of threads."""
    return partial(cpu_subject, request.param)
