"""A GPU through CuPy: memory, streams, graphs and cuBLAS."""

import ctypes
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cuda import pathfinder
from cuda.bindings import driver
from cupy.cuda import cublas, runtime
from numpy.typing import NDArray

from shardline.kernels.cuda.compiler import Compiler
from shardline.kernels.cuda.copier import StreamCopier
from shardline.kernels.cuda.launch import Arrive, Call, Gemm, Launch, Module, Parameters, Prefetch
from shardline.kernels.cuda.target import Target
from shardline.kernels.mapped import copy_into

_MAX_STAGED_BYTES = 128 << 20  # of copies to the device that are still on their way
_INLINE_BYTES = 32 << 10  # the driver takes so few at once, from any memory, and does not wait
_MAX_COMPILERS = 16


class Device:
    """The first GPU that this process sees. Work goes to `stream`, in order, but for prefetches
    and for moves across the bus."""

    def __init__(self) -> None:
        properties = runtime.getDeviceProperties(0)
        self.target = Target.of(
            properties["name"].decode(),
            10 * properties["major"] + properties["minor"],
            properties["multiProcessorCount"],
            properties["sharedMemPerBlockOptin"],
        )
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._prefetches = cupy.cuda.Stream(non_blocking=True)
        self._events: dict[int, Any] = defaultdict(partial(cupy.cuda.Event, disable_timing=True))
        self.host_bytes = 0  # from `allocate_host`
        # Apart, or lasting memory would be carved from freed pieces and keep them all allocated.
        self._lasting, self._passing = cupy.cuda.MemoryPool(), cupy.cuda.MemoryPool()
        cache = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
        nvrtc = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        self._compiler = Compiler(nvrtc, self.target, cache / "shardline")
        self._modules: dict[Module, Any] = {}
        self._functions: dict[tuple[Module, str], Any] = {}
        self._staged: deque[tuple[Any, NDArray[np.uint8]]] = deque()
        self._cublas: int | None = None
        self._copier: StreamCopier | None = None
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self._attributes = [early] if self.target.hopper else []

    def allocate(self, size: int, temporary: bool = False) -> Any:
        """Zeroed memory at the result's `ptr`, for as long as the result is referenced."""
        # Rounding keeps the pool from collecting a piece of every size.
        held = 1 << size.bit_length() if temporary else max(size, 1)
        with self.stream:
            memory = (self._passing if temporary else self._lasting).malloc(held)
        runtime.memsetAsync(memory.ptr, 0, size, self.stream.ptr)
        return memory

    def allocate_host(self, size: int) -> Any:
        """The same in pinned host memory. CuPy's pool would round it up to a power of two."""
        try:
            memory = cupy.cuda.PinnedMemory(max(size, 1))
        except runtime.CUDARuntimeError as error:
            raise MemoryError(f"cannot pin {size >> 20:,} MiB of host memory: {error}") from error
        ctypes.memset(memory.ptr, 0, size)
        self.host_bytes += size
        return memory

    def pin(self, owner: object, data: NDArray[np.uint8]) -> str | None:
        """Pin whole pages for as long as `owner` lives, or return the driver's reason not to."""
        try:
            runtime.hostRegister(data.ctypes.data, data.size, 0)
        except runtime.CUDARuntimeError as error:
            return str(error)
        weakref.finalize(owner, lambda: runtime.hostUnregister(data.ctypes.data)).atexit = False
        return None

    def release_unused(self) -> None:
        self.stream.synchronize()
        self._staged.clear()
        self._passing.free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def allocated_bytes(self) -> int:
        return int(self._lasting.total_bytes() + self._passing.total_bytes())

    def write(self, pointer: int, values: NDArray[Any]) -> None:
        """Start to copy `values`, which the caller may then change."""
        if values.nbytes <= _INLINE_BYTES:
            values = np.ascontiguousarray(values)
            self._copy(pointer, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice)
            return
        self._drop_staged()
        pinned = _pinned(values.nbytes)
        copy_into(pinned, values)
        self._copy(pointer, pinned.ctypes.data, pinned.size, runtime.memcpyHostToDevice)
        self._staged.append((self._event(), pinned))

    def _drop_staged(self) -> None:
        staged = self._staged
        while staged and (staged[0][0].done or sum(s.size for _, s in staged) > _MAX_STAGED_BYTES):
            staged[0][0].synchronize()
            staged.popleft()

    def read(self, pointer: int, size: int) -> Callable[[], NDArray[np.uint8]]:
        """Start to copy to the host. The result waits for that, and for all work before it."""
        pinned = _pinned(size)
        self._copy(pinned.ctypes.data, pointer, size, runtime.memcpyDeviceToHost)
        copied = self._event()
        self._drop_staged()
        self._staged.append((copied, pinned))  # the caller may drop the result unread

        def result() -> NDArray[np.uint8]:
            copied.synchronize()
            return pinned

        return result

    def copier(self) -> StreamCopier:
        if self._copier is None:
            this = weakref.proxy(self)  # a circle would keep the card's memory allocated
            self._copier = StreamCopier(
                self.stream,
                lambda launch, stream: this._launcher(launch, [], stream)(),
                lambda owner, data: this.pin(owner, data),
            )
        return self._copier

    def load(self, modules: Iterable[Module], progress: Callable[[], None] = lambda: None) -> None:
        missing = [module for module in dict.fromkeys(modules) if module not in self._modules]
        if not missing:
            return
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_COMPILERS)) as compilers:
            cubins = compilers.map(self._compiler.cubin, missing)
            for module, cubin in zip(missing, cubins, strict=True):
                self._modules[module] = cupy.cuda.function.Module()
                self._modules[module].load(cubin)
                progress()

    def program(self, calls: Sequence[Call], graph: bool = False) -> Callable[[], None]:
        """A function that queues these calls: as one graph, if asked and if all are launches.
        CuPy cannot capture cuBLAS."""
        launches = [call for call in calls if isinstance(call, Launch)]
        self.load(launch.module for launch in launches)
        if graph and self.target.warpgroups:
            self._divide_memory(launches)
        # A kernel that starts early reads its weights, and prefetched ones may not be there yet.
        early = not any(isinstance(call, Prefetch) for call in calls)
        steps = [self._step(call, early) for call in calls]

        def queue() -> None:
            for step in steps:
                step()

        if not (graph and calls and len(launches) == len(calls)):
            return queue
        self.stream.begin_capture()
        queue()
        captured = self.stream.end_capture()
        captured.upload(self.stream)
        return partial(captured.launch, self.stream)

    def _divide_memory(self, launches: Sequence[Launch]) -> None:
        """Kernels that divide a multiprocessor's memory differently cannot run side by side. So
        all get the most shared memory, unless one needs L1. A graph keeps what it was made with."""
        percent = -1 if any(launch.needs_cache for launch in launches) else 100
        name = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        for launch in {(each.module, each.kernel): each for each in launches}.values():
            _check(launch, *driver.cuFuncSetAttribute(self._function(launch), name, percent))

    def _step(self, call: Call, early: bool) -> Callable[[], None]:
        match call:
            case Launch():
                return self._launcher(call, self._attributes if early else [])
            case Gemm():
                return self._gemm(call)
            case Prefetch():
                return partial(self._prefetch, call)
            case Arrive():
                return partial(self.stream.wait_event, self._events[call.slot])

    def _prefetch(self, p: Prefetch) -> None:
        event, beside = self._events[p.slot], self._prefetches
        event.record(self.stream)
        beside.wait_event(event)
        runtime.memcpyAsync(p.target, p.source, p.size, runtime.memcpyHostToDevice, beside.ptr)
        event.record(beside)

    def _launcher(
        self, launch: Launch, attributes: list[Any], stream: Any = None
    ) -> Callable[[], None]:
        """CuPy's own launcher cannot ask for a dependent launch."""
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = driver.CUstream((stream or self.stream).ptr)
        config.attrs, config.numAttrs = attributes, len(attributes)
        function, parameters = self._function(launch), Parameters(launch.arguments)

        def queue() -> None:
            _check(launch, *driver.cuLaunchKernelEx(config, function, parameters.address, 0))

        return queue

    def _function(self, launch: Launch) -> Any:
        key = launch.module, launch.kernel
        if key not in self._functions:
            function = driver.CUfunction(
                self._modules[launch.module].get_function(launch.kernel).ptr
            )
            names = driver.CUfunction_attribute
            status, static = driver.cuFuncGetAttribute(
                names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
            )
            _check(launch, status)
            most = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _check(
                launch,
                *driver.cuFuncSetAttribute(function, most, self.target.shared_bytes - static),
            )
            self._functions[key] = function
        return self._functions[key]

    def _gemm(self, g: Gemm) -> Callable[[], None]:
        if self._cublas is None:
            self._cublas = cublas.create()
        handle, scale, zero = self._cublas, ctypes.c_float(g.scale), ctypes.c_float(0)
        half, single = runtime.CUDA_R_16F, runtime.CUDA_R_32F

        def queue() -> None:
            with self.stream:
                cublas.gemmEx(
                    *(handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, g.rows, g.tokens, g.width),
                    *(ctypes.addressof(scale), g.weights, half, g.width, g.x, half, g.width),
                    *(ctypes.addressof(zero), g.out, single, g.out_stride),
                    *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
                )

        return queue

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            runtime.memcpyAsync(target, source, size, kind, self.stream.ptr)

    def _event(self) -> Any:
        event = cupy.cuda.Event(block=True, disable_timing=True)
        event.record(self.stream)
        return event


def _pinned(size: int) -> NDArray[np.uint8]:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)


def _check(launch: Launch, status: Any) -> None:
    if status:
        raise RuntimeError(f"kernel {launch.kernel} of {launch.module} failed: {status.name}")
