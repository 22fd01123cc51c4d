"""A stand-in for the CUDA back end's Device that runs the kernels' own source on the CPU.

It checks indexing, bounds, barriers and arithmetic where there is no GPU. It knows nothing of
overlap between kernels or of PTX itself: `ptx.cuh` is replaced by its definition in C++.
"""

import ctypes
import mmap
import platform
import re
import shutil
import subprocess
from collections import deque
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from shardline.kernels.caches import Region
from shardline.kernels.cuda.compiler import source_of, sources
from shardline.kernels.cuda.launch import Arrive, Gemm, Parameters, Prefetch, round_up
from shardline.kernels.cuda.moves import copy_launch
from shardline.kernels.cuda.target import PORTABLE_SHARED_BYTES, Target
from shardline.kernels.mapped import copy_into
from tests.support.kept import digest, kept_folder, making

HERE = Path(__file__).parent
TARGET = Target(80, 8, PORTABLE_SHARED_BYTES, False)
HOPPER = Target(90, 6, 227 << 10, True)
FLAGS = ["-std=c++17", "-O1", "-mf16c", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]


def require_emulator():
    if platform.machine() != "x86_64" or platform.system() != "Linux" or not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++ on x86-64 Linux")


class Memory:
    """It ends, to within its alignment, at a page that faults."""

    def __init__(self, size):
        size, page = round_up(size, 16), mmap.PAGESIZE
        self._pages = np.frombuffer(mmap.mmap(-1, round_up(size, page) + page), np.uint8)
        guard = self._pages.ctypes.data + self._pages.size - page
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0)
        self.ptr = guard - size


class EmulatedCopier:
    """A copy beside the steps lands as late as it may, so that any missing wait shows."""

    def __init__(self, device):
        self._device, self.under_way = device, deque()
        self.steps = self

    def allocate_host(self, size):
        memory = self._device.allocate_host(size)
        return Region(memory.ptr, memory)

    def copy(self, runs):
        if len(runs):
            runs = np.ascontiguousarray(runs)
            launch = replace(copy_launch(runs.ctypes.data, len(runs)), grid=(3, 1, 1))
            self._device.program([launch])()

    def transfer(self, target, source, size):
        ctypes.memmove(target, source, size)

    def buffer(self, size):
        self._buffer = Memory(size)
        return self._buffer.ptr

    def beside(self, work):
        self.under_way.append(work)

        def wait():
            while work in self.under_way:
                self.under_way.popleft()(self)

        return wait


class EmulatedDevice:
    stream = None

    def __init__(self, target=TARGET):
        self.target, self.host_bytes, self._coming = target, 0, {}
        self._copier = EmulatedCopier(self)

    def copier(self):
        return self._copier

    def allocate_host(self, size):
        self.host_bytes += size
        return Memory(size)

    def pin(self, owner, data):
        """All memory is in reach."""

    def allocate(self, size, temporary=False):
        return Memory(size)

    def release_unused(self):
        """There is no pool to trim."""

    def load(self, modules, progress):
        """Kernels are compiled at their first launch, since most are never launched."""

    def write(self, pointer, values):
        copy_into(staged := np.empty(values.nbytes, np.uint8), values)
        ctypes.memmove(pointer, staged.ctypes.data, staged.size)

    def read(self, pointer, size, spin=False):
        data = np.frombuffer(bytearray(ctypes.string_at(pointer, size)), np.uint8)
        return lambda: data

    def program(self, calls, graph=False):
        def run():
            for call in calls:
                self._call(call)

        return run

    def _call(self, call):
        match call:
            case Gemm():
                _gemm(call)
            case Prefetch():  # spoils its target at once and lands last, so that any race shows
                ctypes.memset(call.target, 0xFF, call.size)
                self._coming[call.slot] = call
            case Arrive():
                copy = self._coming.pop(call.slot)
                ctypes.memmove(copy.target, copy.source, copy.size)
            case _:
                self._launch(call)

    def _launch(self, launch):
        assert launch.shared_bytes <= self.target.shared_bytes and launch.threads <= 1024
        assert min(launch.grid) > 0 and max(launch.grid[1:]) < 65536
        names = re.findall(
            r"^KERNEL (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources()[launch.module.file], re.M
        )
        exports = "".join(f"EXPORT({name})\n" for name in names)
        library = _library(source_of(launch.module, self.target) + exports)
        shape = (ctypes.c_uint * 5)(*launch.grid, launch.threads, launch.shared_bytes)
        parameters = Parameters(launch.arguments)
        library[f"launch_{launch.kernel}"](shape, ctypes.c_void_p(parameters.address))


def _gemm(g):
    def view(pointer, rows, stride, dtype):
        size = rows * stride * np.dtype(dtype).itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype).reshape(rows, -1)

    x = view(g.x, g.tokens, g.width, np.float16).astype(np.float32)
    weights = view(g.weights, g.rows, g.width, np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):  # padding rows hold anything
        view(g.out, g.tokens, g.out_stride, np.float32)[:, : g.rows] = g.scale * (x @ weights.T)


@cache
def _folder():
    """The kernels with the emulator's files laid over them."""
    own = {path.name: path.read_text() for path in sorted(HERE.glob("*.[ch]*"))}
    files = sources() | own
    folder = kept_folder("emulator", files, FLAGS, subprocess.check_output(["g++", "--version"]))
    if not (header := folder / "cuda.h.gch").exists():
        for name, text in files.items():
            with making(folder / name) as partial:
                partial.write_text(text)
        with making(header) as partial:
            command = ["g++", *FLAGS, "-fPIC", "-x", "c++-header", "cuda.h", "-o", partial]
            subprocess.run(command, cwd=folder, check=True)
    return folder


@cache
def _scheduler():
    return _compile('#include "scheduler.cpp"', ctypes.RTLD_GLOBAL)


@cache
def _library(source):
    _scheduler()
    return _compile('#include "cuda.h"\n' + source, ctypes.RTLD_LOCAL)


def _compile(source, mode):
    path = _folder() / f"{digest(source)}.so"
    if not path.exists():
        with making(path) as partial:
            command = ["g++", *FLAGS, "-shared", "-fPIC", "-x", "c++", "-", "-o", partial]
            subprocess.run(command, input=source, text=True, cwd=_folder(), check=True)
    return ctypes.CDLL(str(path), mode)
