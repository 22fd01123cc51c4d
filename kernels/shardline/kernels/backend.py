"""The ops that a model is written in. `reference/backend.py` spells out what each computes.

Ops are as coarse as the fused kernels and never wait for the device. A back end chooses its own
activation formats, and its kernels by the number of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from shardline.kernels.batch import Batch, Floats, Limits, Outputs
from shardline.kernels.caches import CacheSizes
from shardline.kernels.records import Activation as Activation
from shardline.kernels.weight import Weight

MOST_ATTENTION_KINDS = 8  # shapes and windows, on one back end

# Each back end has its own types for these, and the model only passes them around.
Tensor: TypeAlias = Any  # activations, [rows, width]
Matrix: TypeAlias = Any  # a loaded Weight
Vector: TypeAlias = Any  # loaded float32 values
Pages: TypeAlias = Any  # one layer's keys and values, for all pages
Slots: TypeAlias = Any  # one layer's state for all slots, which moves take as plain bytes
Journal: TypeAlias = Any  # for all slots, what one op needs to replay tentative rows
# The model's final states: a slot has those of its last PAGE_TOKENS rows, and a page its last one.
Trail: TypeAlias = Any
Picks: TypeAlias = Any  # the experts chosen for each row, and their weights
# A Batch in device memory. `batch` is that Batch, and `hidden` the float32 residual stream, which
# is all that outlives `release`. Its tensors may have padding rows past the batch's own.
Frame: TypeAlias = Any
Forward: TypeAlias = Callable[[Frame], None]


@dataclass(frozen=True)
class Norm:
    """RMS norm over as many values as `gain` has."""

    gain: Vector
    epsilon: float


@dataclass(frozen=True)
class Rope:
    """Turns the first 2 * `pairs` values of a head: pair i by position * frequencies[i]."""

    frequencies: Vector
    pairs: int
    adjacent: bool  # pair i is (2i, 2i + 1) rather than (i, i + pairs)
    magnitude: float  # multiplies the turned values
    # Queries are multiplied by 1 + temperature * ln(1 + position // period).
    temperature: float = 0.0
    period: int = 1
    # With `Batch.places`, pair i turns by `down` if i % 3 == 1 and i // 3 is below the first of
    # these, by `across` if i % 3 == 2 and i // 3 is below the second, and otherwise by `time`.
    sections: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Router:
    """Scores experts by softmax or sigmoid, and takes the best `used` by score + bias."""

    used: int
    sigmoid: bool
    bias: Vector | None
    normalize: bool  # the chosen scores are divided by their sum
    scale: float
    factors: Vector | None = None  # multiply each expert's weight, last
    # Only the best groups of adjacent experts compete. A group has the sum of its best two.
    groups: int = 1
    used_groups: int = 1


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet's constants. Value head j uses key head j % key_heads."""

    key_heads: int
    value_heads: int
    size: int  # of every head; the state is [value_heads, size, size]
    decay_rate: Vector
    decay_bias: Vector
    epsilon: float
    grouped: bool = False  # it uses key head j // (value_heads / key_heads) instead

    @property
    def journal_floats(self) -> int:
        """A row's keys and values, and two gates for each head, in whole fours."""
        return (self.key_heads + self.value_heads) * self.size + 4 * -(-self.value_heads // 2)


@dataclass(frozen=True)
class Scan:
    """Mamba-2's constants. Adjacent heads share a group's B and C."""

    heads: int
    size: int  # of every head; the state is [heads, size, state_size]
    groups: int
    state_size: int
    decay_rate: Vector
    step_bias: Vector
    skip: Vector

    @property
    def journal_floats(self) -> int:
        """A row's x and B, and a step for each head, in whole fours."""
        return self.heads * self.size + self.groups * self.state_size + 4 * -(-self.heads // 4)


@runtime_checkable
class Unfinished(Protocol):
    """What `prepare` may return: it runs any step, but some sooner after further work."""

    def prepare_more(self) -> bool:
        """Do some tens of milliseconds of that work. Returns whether any is left."""


class Backend(Protocol):
    """One device. It is built from `Limits` and the width of the residual stream."""

    # Loading. What is `on_host` stays in host memory, though the device has memory of its own.

    def matrix(self, weight: Weight, on_host: bool = False) -> Matrix:
        """Load a weight for products and `look_up`. The result never reads `weight` again."""

    def finish(self, matrix: Matrix, activation: Activation, bias: Floats | None) -> Matrix:
        """The same weights, with this activation where they are a gate. A stack of experts may
        also have a bias, [experts, rows]."""

    def vector(self, values: Floats) -> Vector: ...

    def taps(self, values: Floats) -> Vector:
        """Load [width, 4] values for `conv`, each channel's oldest first."""

    def pages(
        self,
        heads: int,
        key_width: int,
        value_width: int,
        latent: bool,
        on_host: bool = False,
        window: int = 0,
    ) -> Pages:
        """A `latent` cache stores keys only: a value is the first `value_width` of its key.

        With a `window`, a query sees only so many keys, its own included, and the cache lies in
        the slots.
        """

    def slots(self, floats: int, on_host: bool = False) -> Slots: ...

    def journal(self, floats: int, shared: bool, on_host: bool = False) -> Journal:
        """`Limits.journal_rows` rows of so many floats for each slot. No move copies them."""

    def trail(self) -> Trail: ...

    @property
    def limits(self) -> Limits: ...

    def sibling(self, limits: Limits, hidden: int) -> "Backend":
        """A back end for another `forward`, whose steps run in order with this one's.

        Either may use what the other has loaded, and the tokens that the other remembers.
        """

    def cache_sizes(self) -> CacheSizes:
        """Of one page and one slot, over all that is loaded."""

    def prepare(self, forward: Forward, progress: Callable[[], None]) -> Forward:
        """Record and compile `forward`, and return a function that has its effect.

        That function replays the recorded ops for any frame, so `forward` may branch on one thing
        only: whether the batch has outputs. It also keeps alive the weights and caches they use.
        """

    def memory_bytes(self) -> int:
        """What the back end holds now. Cheap, and safe to call from any thread."""

    # A step. Calls come from one thread. Any thread may call the functions that they return, which
    # wait for the device; those stay valid while later steps run.

    def upload(self, batch: Batch) -> Frame:
        """Begin a step, and make its moves in all `Pages` and `Slots`."""

    def write(self, frame: Frame, hidden: Floats) -> None:
        """Set the residual stream from host memory."""

    def read(self, frame: Frame, norm: Norm | None = None) -> Callable[[], Floats]:
        """Copy the batch's rows of the residual stream to the host, normed if asked."""

    def outputs(self, frame: Frame) -> Callable[[], Outputs]:
        """Copy what `sample` chose to the host. With no outputs, this just waits for the step."""

    # Ops

    def release(self) -> None:
        """Let later ops reuse the memory of every tensor but the residual stream."""

    def look_up(self, frame: Frame, table: Matrix) -> None:
        """Set the residual stream to the tokens' rows."""

    def add_features(self, frame: Frame, part: int) -> None:
        """Add a part of `Batch.features` to its rows of the stream. Part 0 replaces them."""

    def token_rows(self, frame: Frame, table: Matrix) -> Tensor:
        """The tokens' rows, for `linear` or `gated_input`."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """`x` is the residual stream or a result of `linear`. The result feeds products only."""

    def spare_other_rows(self, frame: Frame) -> None:
        """Until `release`, products may leave out the rows of the stream that will not be read:
        all but those of outputs, unless the batch asks for embeddings."""

    def norm_outputs(self, frame: Frame, norm: Norm) -> Tensor:
        """`norm` of the residual rows that the batch's outputs name."""

    def linear(
        self, x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Vector] | None = None
    ) -> list[Tensor]:
        """One product per matrix, for up to four matrices of any types."""

    def add_linear(
        self,
        frame: Frame,
        x: Tensor,
        matrix: Matrix,
        gate: Tensor | None = None,
        bias: Vector | None = None,
        scale: float = 1.0,
    ) -> None:
        """Add scale * product + bias to the residual stream, each row times sigmoid of its one
        `gate` value."""

    def branch_linear(self, frame: Frame, x: Tensor, matrix: Matrix) -> Tensor:
        """A product for the next `add_normed`, with no `norm` of the residual stream between."""

    def add_normed(
        self, frame: Frame, branches: Sequence[tuple[Tensor, Norm]], norm: Norm | None, keep: float
    ) -> None:
        """Multiply the residual stream by `keep`, and add the sum of up to two normed branches,
        itself normed if asked. The stream may be its own branch."""

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        """The gate's activation of gate x and up x. The result feeds one product only."""

    def gated_input(
        self, frame: Frame, gate: Matrix, x: Tensor, norm: Norm, rows: Tensor, scale: float
    ) -> Tensor:
        """As `gated_linear` of the residual stream, with norm(x) + scale * rows for up values."""

    def head_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiply head h of `x` by group h of `matrix`."""

    def rope_store(
        self,
        frame: Frame,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        norms: Sequence[Norm] | None,
        rope: Rope,
        pages: Pages,
    ) -> Tensor:
        """Norm and turn each head of q and k, cache k and v, and return queries for `attend`.

        The norms are q's, k's and v's, as far as they go. The first two may span all heads. Without
        k and v, nothing is cached.

        Where keys are cached in 4 bits, q and k also go through a Hadamard transform. It keeps
        their products, and spreads the few large channels of a key that would drown the others.
        """

    def latent_store(
        self,
        frame: Frame,
        q_latent: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        norm: Norm,
        rope: Rope,
        pages: Pages,
    ) -> Tensor:
        """Cache [norm(latent) | turned k_rope]; return [q_latent | turned q_rope] per head."""

    def attend(
        self,
        frame: Frame,
        q: Tensor,
        pages: Pages,
        scale: float,
        gate: Tensor | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        """Causal attention, times sigmoid(gate). The result feeds products only.

        With `Limits.whole_pictures`, a row sees as far ahead as its `Place` says.
        A head's sink is one more score, which has no value.
        Past a sequence's end, its last page may hold any bits.
        """

    def slide(self, frame: Frame, pages: Pages) -> None:
        """Keep a window's new keys. It comes after their last `attend`, and before any other
        window's are stored."""

    def conv(
        self,
        frame: Frame,
        x: Tensor,
        taps: Vector,
        slots: Slots,
        bias: Vector | None = None,
        gates: tuple[Tensor, Tensor] | None = None,
        journal: Journal | None = None,
    ) -> Tensor:
        """silu of a causal depthwise convolution. `gates` take the place of silu: the first
        multiplies the input, and the second the result. A journal is as wide as `x`."""

    def scan(
        self,
        frame: Frame,
        xbc: Tensor,
        steps: Tensor,
        gate: Tensor,
        scan: Scan,
        slots: Slots,
        journal: Journal | None = None,
    ) -> Tensor:
        """Advance each sequence's state over its rows; return what C reads, times silu(gate).

        The journal is shared, and has `scan.journal_floats`.
        """

    def group_norm(self, x: Tensor, norm: Norm, groups: int) -> Tensor:
        """`norm` of each of so many parts of a row. The result feeds products only."""

    def delta_rule(
        self,
        frame: Frame,
        qkv: Tensor,
        beta: Tensor,
        alpha: Tensor,
        rule: DeltaRule,
        slots: Slots,
        journal: Journal | None = None,
    ) -> Tensor:
        """Advance each sequence's state over its rows, and return what the queries read.

        The journal is shared, and has `rule.journal_floats`.
        """

    def join_states(
        self,
        frame: Frame,
        table: Matrix,
        norms: tuple[Norm, Norm],
        trail: Trail,
        final: Norm | None,
    ) -> Tensor:
        """[norm of a token's row of `table` | norm of the state before it], for products only.

        A state is `final` of a residual row, comes from the trail, or at position 0 is zero.
        Without `final`, sequences have one row each, and the residual stream is set to zero.
        """

    def keep_states(self, frame: Frame, norm: Norm, trail: Trail) -> None:
        """Put `norm` of the residual stream on the trail."""

    def gated_norm(self, x: Tensor, norm: Norm, gate: Tensor) -> Tensor:
        """norm of each head of x, times silu(gate). The result feeds `add_linear` only."""

    def route(self, frame: Frame, logits: Tensor, router: Router) -> Picks: ...

    def add_experts(
        self, frame: Frame, x: Tensor, picks: Picks, gate: Matrix, up: Matrix, down: Matrix
    ) -> None:
        """Add the weighted sum of each row's gated feed-forward experts to the residual stream."""

    def branch_experts(
        self, frame: Frame, x: Tensor, picks: Picks, gate: Matrix, up: Matrix, down: Matrix
    ) -> Tensor:
        """That sum, as `branch_linear` returns a product."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replace each x by cap * tanh(x / cap)."""

    def sample(self, frame: Frame, logits: Tensor) -> None:
        """Choose a token for each of the batch's outputs, as `records.Output` describes."""
