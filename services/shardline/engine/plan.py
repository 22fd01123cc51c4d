"""Where a model's layers run, and how much each replica holds."""

from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from shardline.kernels.batch import Limits
from shardline.model.drafter import DrafterSource
from shardline.model.host import NO_SHARE, HostShare
from shardline.model.projector_source import Projector
from shardline.worker.devices.launch_queues import LaunchQueues
from shardline.worker.devices.names import CPU


@dataclass(frozen=True)
class StagePlan:
    """One stage: a range of layers on one device."""

    device: str  # "CPU" or "CUDA0", numbered as on its node
    # The first stage also holds the token table, and the last the output head. The last one's
    # range may be empty, as with `-ngl 1`.
    layers: range
    memory_bytes: int  # expected, with the KV pool full
    threads: int = 1
    node: str | None = None  # Ray's node id; None is this machine
    gpu_uuid: str | None = None
    launch_queues: LaunchQueues | None = None  # None on the CPU
    # What a GPU's stage keeps in host memory: its size, and the same in words.
    host: HostShare = NO_SHARE
    host_bytes: int = 0
    on_host: str = ""
    page_bytes: int = 0  # of one page in all its layers, on the device or in the host's tier
    tier_bytes: int = 0  # of host memory, besides all the above, with that tier full
    tower_bytes: int = 0  # for pictures: a part of `memory_bytes` and `host_bytes` together


@dataclass(frozen=True)
class Drafting:
    """An MTP block or a draft model, on the last stage."""

    source: DrafterSource
    is_block: bool
    most: int  # tokens in a draft
    share: float  # the weights that it reads for a token, as a share of the model's
    vocab: int
    context: int
    recurrent: bool = False


@dataclass(frozen=True)
class Speculation:
    """Where drafts come from. By default, from nowhere."""

    ngram_most: int = 0  # tokens in a draft from the request's own text
    drafting: Drafting | None = None
    # For benchmarks: the chance of each drafted token to be kept if those before it were, right or
    # wrong. Drafts then have this length.
    imposed: tuple[float, ...] = ()

    @property
    def most(self) -> int:
        return max(self.ngram_most, self.drafting.most if self.drafting else 0)

    @property
    def imposed_length(self) -> float | None:
        """The mean number of tokens that a verification then yields."""
        return round(1 + sum(accumulate(self.imposed, mul)), 6) if self.imposed else None

    @property
    def source(self) -> DrafterSource | None:
        return self.drafting.source if self.drafting else None


@dataclass(frozen=True)
class ReplicaPlan:
    """One pipeline and the sizes that its scheduler works within."""

    stages: tuple[StagePlan, ...]
    limits: Limits
    spare_pages: int = 0  # of `limits.pages`, which sequences leave to the prefix cache
    # The rows of a step while some sequence is decoding, if fewer than `limits.step_tokens`.
    shared_step_tokens: int | None = None
    # Where memory is committed as it is used: the most snapshots that are superseded, or are of a
    # first turn and larger than its keys and values.
    doubtful_snapshots: int | None = None
    speculation: Speculation = field(default_factory=Speculation)
    projector: Projector | None = None  # whose tower the first stage runs
    encoder: bool = False  # whether the model takes whole inputs, in one stage and with no cache

    @property
    def max_running(self) -> int:
        return self.limits.slots

    @property
    def recurrent(self) -> bool:
        """Whether slots hold state, so that a prefix hit needs a snapshot."""
        return self.limits.snapshot_pages > 0

    @property
    def pool_pages(self) -> int:
        """What running sequences may hold together."""
        return self.limits.pages - self.spare_pages

    @property
    def page_bytes(self) -> int:
        return sum(stage.page_bytes for stage in self.stages)

    @property
    def tier_bytes(self) -> int:
        return self.limits.host_pages * self.page_bytes

    @property
    def usual_step_tokens(self) -> int:
        return self.shared_step_tokens or self.limits.step_tokens

    @property
    def on_one_gpu(self) -> bool:
        """Whether it is a single stage that has all its weights on a card."""
        stage, *others = self.stages
        return stage.device != CPU and not (others or stage.host.matrices)

    @property
    def copies_beside(self) -> bool:
        """Whether pages go to the host and back while steps run."""
        return any(stage.device != CPU for stage in self.stages)

    @property
    def streams(self) -> bool:
        """Whether a step of prompts takes a fixed time at least, for weights to cross the bus."""
        return any(stage.host.matrices and stage.host.streams for stage in self.stages)


@dataclass(frozen=True)
class Plan:
    replicas: tuple[ReplicaPlan, ...]
    notes: tuple[str, ...] = ()  # for the log: skipped GPUs, a spill to the CPU

    @property
    def context(self) -> int:
        """The most tokens that a request may have on any replica."""
        return min(replica.limits.context for replica in self.replicas)
