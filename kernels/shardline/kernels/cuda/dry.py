"""The CUDA back end on a device that only counts memory. It needs no CUDA library."""

from collections.abc import Callable
from typing import Any

from shardline.kernels.backend import Forward
from shardline.kernels.batch import Limits
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.launch import round_up
from shardline.kernels.cuda.matrix import Address
from shardline.kernels.cuda.target import Target

# What others allocate: the context, cuBLAS, NCCL and graphs. It covers a step's tables and
# the buffer of moves too.
RUNTIME_BYTES = 800 << 20
_PAGE_BYTES = 2 << 20


def driver_bytes(size: int) -> int:
    """The driver gives a large allocation whole pages."""
    return round_up(size, _PAGE_BYTES) if 2 * size > _PAGE_BYTES else size


class DryCudaBackend(CudaBackend):
    def __init__(self, limits: Limits, hidden: int, target: Target, spare: int = 0) -> None:
        super().__init__(limits, hidden, counting_device(target))
        self._device.allocate(spare)

    def prepare(self: CudaBackend, forward: Forward, progress: Callable[[], None]) -> Forward:
        self._allocate_scratch(forward)
        return forward


def counting_device(target: Target) -> Any:
    return _Counter(target)


class _Counter:
    """As much of a `Device` as loading needs."""

    stream = None

    def __init__(self, target: Target) -> None:
        self.target = target
        self._bytes, self.host_bytes = RUNTIME_BYTES, 0

    def allocate(self, size: int, temporary: bool = False) -> Address:
        address = self._bytes
        if not temporary:
            self._bytes += driver_bytes(size)
        return Address(address)

    def allocate_host(self, size: int) -> Address:
        self.host_bytes += size
        return Address(self.host_bytes)

    def allocated_bytes(self) -> int:
        return self._bytes

    def write(self, pointer: int, values: object) -> None:
        """There is nowhere to write."""

    def copier(self) -> None:
        """Nothing is ever moved."""

    def program(self, calls: object) -> Callable[[], None]:
        return lambda: None
