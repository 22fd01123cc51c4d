"""The plugin of `--racecheck`, for runs under `compute-sanitizer --tool racecheck`."""

from dataclasses import replace

import pytest

from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.target import Target

_backends = []


@pytest.fixture(autouse=True)
def few_multiprocessors(monkeypatch):
    """Rings then turn on small matrices. And the tool takes host memory for each block."""
    whole = Target.of
    monkeypatch.setattr(Target, "of", lambda *card: replace(whole(*card), multiprocessors=8))


@pytest.fixture(autouse=True)
def lasting_backends(monkeypatch):
    """Under the tool, freeing one can crash the process."""
    make = CudaBackend.__init__

    def make_and_keep(backend, *arguments, **options):
        _backends.append(backend)
        make(backend, *arguments, **options)

    monkeypatch.setattr(CudaBackend, "__init__", make_and_keep)
