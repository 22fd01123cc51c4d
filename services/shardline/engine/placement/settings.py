"""What an operator can choose about placement. None leaves a choice to the planner."""

from dataclasses import dataclass, field

from shardline.engine.plan import Speculation
from shardline.model.projector_source import Projector
from shardline.worker.devices.names import CPU


@dataclass(frozen=True)
class PlacementSettings:
    devices: tuple[str, ...] = ()  # the stages in order, "CPU" or "CUDA0"; none is automatic
    gpu_only: bool = False  # `-dev gpu`: automatic, but never the CPU
    gpu_layers: int | None = None  # `-ngl`, in which the output head counts as the last layer
    tensor_split: tuple[float, ...] = ()
    single_gpu: int | None = None  # `-sm none`: the position of `-mg` among the GPUs
    replicas: int | None = 1
    # `-ot`, `--cpu-moe` and their like: patterns of tensor names, each with "CPU" or "CUDA0"
    overrides: tuple[tuple[str, str], ...] = ()
    op_offload: bool = True  # whether large steps bring host matrices to the GPU
    kv_offload: bool = True  # whether a GPU's layers keep their caches on it

    pool_tokens: int | None = None  # `-c`
    max_running: int | None = None  # `-np`
    step_tokens: int | None = None  # `-ub`
    most_step_tokens: int | None = None  # `-b`
    kv_type: str = "f16"
    tier_bytes: int | None = None  # `-cram`; -1 is as much as an automatic choice may take
    threads: int | None = None  # of each stage that computes on the CPU
    launch_queues: str = "auto"
    speculation: Speculation = field(default_factory=Speculation)
    projector: Projector | None = None
    needs_projector: bool = True  # or else it is left out where it would stop the start

    check_memory: bool = True  # `--fit`
    margin_bytes: int = 1 << 30  # what automatic choices leave free on each device
    least_pool_tokens: int = 4096  # what an automatic layout must have room for
    spare_share: float = 1.0  # of spare memory, what automatic sizes take from other models

    def host_layers(self, layers: int) -> int:
        """How many of a model's first layers `-ngl` leaves off the GPUs."""
        return max(layers + 1 - self.gpu_layers, 0) if self.gpu_layers else 0

    @property
    def needs_gpus(self) -> bool:
        """Whether placement may look at GPUs at all."""
        return self.gpu_layers != 0 and set(self.devices) != {CPU}
