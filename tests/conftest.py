"""What tests need from outside the project. Each skips with a reason where it is absent."""

import os
import shutil
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--racecheck", action="store_true", help="suit compute-sanitizer's racecheck")


def pytest_configure(config):
    # A background job ignores SIGINT, and so would every program that tests end with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("racecheck"):
        config.pluginmanager.import_plugin("tests.support.racecheck")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not any(Path("/dev").glob("nvidia[0-9]*")):
            pytest.skip("needs an NVIDIA GPU")
        if find_spec("cupy") is None:
            pytest.skip("needs the cuda12 or cuda13 extra")


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `conformance/`."""
    path = Path(os.environ.get("SHARDLINE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (path / "conformance").is_dir():
        pytest.skip("needs the conformance set: SHARDLINE_SHARED names the folder that holds it")
    return path


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs, which serve as the oracle."""
    folder = os.environ.get("SHARDLINE_LLAMA_CPP")
    if not folder:
        pytest.skip("needs llama.cpp: SHARDLINE_LLAMA_CPP names the folder of llama-server")
    return Path(folder)


@pytest.fixture(scope="session")
def llama_cpp_source():
    folder = os.environ.get("SHARDLINE_LLAMA_CPP_SOURCE")
    if not folder:
        pytest.skip("needs SHARDLINE_LLAMA_CPP_SOURCE, a source tree of llama.cpp")
    return Path(folder)


@pytest.fixture(scope="session")
def namespaces():
    """For tests that make networks of their own, and watch them."""
    for program in ("unshare", "nsenter", "ip", "strace", "curl"):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    if subprocess.run(["unshare", "-rnp", "--fork", "--mount-proc", "true"]).returncode:
        pytest.skip("needs the right to make user and network namespaces")
