"""Makers of back ends that allocate and compute nothing.

A model loads and prepares on one as on the real one, and its `memory_bytes` is then what the real
one would hold. They are values, so that results can be kept by them.
"""

from dataclasses import dataclass

from shardline.kernels.backend import Backend
from shardline.kernels.batch import Limits
from shardline.kernels.cpu.dry import DryCpuBackend
from shardline.kernels.cpu.stack import DryCpuStack
from shardline.kernels.cuda.chain_launches import mail_bytes
from shardline.kernels.cuda.dry import RUNTIME_BYTES, DryCudaBackend
from shardline.kernels.cuda.stack import DryCudaStack
from shardline.kernels.cuda.target import Target
from shardline.kernels.hybrid.dry import DryHybridBackend
from shardline.kernels.stacks import StackBackend, StackLimits

# It needs as much scratch as any card. Without `wgmma` large products take more, and this many
# multiprocessors leave as many partial sums as an H100's larger tiles do.
_LARGEST = Target(capability=100, multiprocessors=330, shared_bytes=227 << 10, hopper=True)


@dataclass(frozen=True)
class DryCpu:
    threads: int = 1
    runtime_bytes = 0

    def __call__(self, limits: Limits, hidden: int) -> Backend:
        return DryCpuBackend(limits, hidden, self.threads)

    def stack(self, limits: StackLimits) -> StackBackend:
        return DryCpuStack(limits, self.threads)


@dataclass(frozen=True)
class DryGpu:
    target: Target = _LARGEST
    runtime_bytes = RUNTIME_BYTES

    def __call__(self, limits: Limits, hidden: int) -> Backend:
        spare = mail_bytes(hidden) if self.target is _LARGEST else 0  # which only an H100 has
        return DryCudaBackend(limits, hidden, self.target, spare)

    def stack(self, limits: StackLimits) -> StackBackend:
        return DryCudaStack(limits)

    def hybrid(self, limits: Limits, hidden: int, streams: bool) -> DryHybridBackend:
        return DryHybridBackend(limits, hidden, self.target, streams)


Dry = DryCpu | DryGpu
