"""The CUDA back end on a device that only counts memory. It needs no CUDA library."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

from shardline.kernels.backend import Forward
from shardline.kernels.batch import Limits
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.launch import round_up
from shardline.kernels.cuda.target import Target

# What others allocate: the context, cuBLAS, NCCL and graphs. It covers a step's tables too.
RUNTIME_BYTES = 800 << 20
_PAGE_BYTES = 2 << 20


def driver_bytes(size: int) -> int:
    """The driver gives a large allocation whole pages."""
    return round_up(size, _PAGE_BYTES) if 2 * size > _PAGE_BYTES else size


class DryCudaBackend(CudaBackend):
    def __init__(self, limits: Limits, hidden: int, target: Target) -> None:
        super().__init__(limits, hidden, cast(Any, _Counter(target)))

    def prepare(self, forward: Forward, progress: Callable[[], None]) -> Forward:
        self._allocate_scratch(forward)
        return forward


class _Memory(NamedTuple):
    ptr: int


class _Counter:
    """As much of a `Device` as loading needs."""

    stream = None

    def __init__(self, target: Target) -> None:
        self.target = target
        self._bytes = RUNTIME_BYTES

    def allocate(self, size: int, temporary: bool = False) -> _Memory:
        address = self._bytes
        if not temporary:
            self._bytes += driver_bytes(size)
        return _Memory(address)

    def allocated_bytes(self) -> int:
        return self._bytes

    def write(self, pointer: int, values: object) -> None:
        """There is nowhere to write."""

    def program(self, calls: object) -> Callable[[], None]:
        return lambda: None
