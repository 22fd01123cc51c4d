"""What the kernels may assume of a GPU."""

import os
from dataclasses import dataclass

LEAST_CAPABILITY = 80
PORTABLE_SHARED_BYTES = 99 << 10  # what every supported GPU gives a block


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # per block
    hopper: bool  # whether to use what sm_90 added, such as dependent launch
    alone: bool = True  # false under MPS, where other processes may hold some multiprocessors

    @property
    def warpgroups(self) -> bool:
        """Whether to use `wgmma`, which later GPUs lack again."""
        return self.hopper and self.capability == 90

    @property
    def chains(self) -> bool:
        """Whether to use `chain.cu`, whose blocks must all run at once."""
        return self.warpgroups and self.alone

    @classmethod
    def of(cls, name: str, capability: int, multiprocessors: int, shared_bytes: int) -> "Target":
        if capability < LEAST_CAPABILITY:
            raise RuntimeError(
                f"{name} (sm_{capability}) is too old: the kernels need sm_{LEAST_CAPABILITY}"
            )
        if os.environ.get("SHARDLINE_CUDA_PORTABLE") == "1":
            return cls(capability, multiprocessors, PORTABLE_SHARED_BYTES, False)
        return cls(capability, multiprocessors, shared_bytes, capability >= 90)
