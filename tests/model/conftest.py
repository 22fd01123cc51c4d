from functools import partial

import pytest

from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cuda.backend import CudaBackend


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def make(request):
    """Makes a fast back end from limits and the residual stream's width."""
    return CudaBackend if request.param == "cuda" else partial(CpuBackend, threads=2)
