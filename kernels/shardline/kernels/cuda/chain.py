"""Products of few rows that follow each other, as one launch of `chain.cu` will run them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from shardline.kernels.backend import Norm, Router
from shardline.kernels.cuda.matrix import Matrix
from shardline.kernels.cuda.tensors import Floats, Operand

MOST_ROWS, MOST_PHASES = 8, 8


class Layout(IntEnum):
    """As in `chain.cuh`."""

    PLAIN = 0
    BY_HEAD = 1
    EACH_EXPERT = 2
    ALL_EXPERTS = 3


@dataclass(frozen=True)
class Routing:
    """Picks that a chain has yet to make."""

    logits: Floats
    router: Router


@dataclass(frozen=True)
class Phase:
    """One product. If it has both kinds of result, the halves are the `norm` of the floats."""

    x: Operand
    matrices: Sequence[Matrix]
    floats: Floats | None = None
    halves: Operand | None = None
    layout: Layout = Layout.PLAIN
    gated: bool = False
    adds: bool = False  # to the floats, which are the residual stream
    bias: int = 0
    gate: Floats | None = None
    routing: Routing | None = None
    norm: Norm | None = None

    def inputs(self) -> Iterator[Floats | Operand]:
        return filter(None, (self.x, self.gate, self.routing and self.routing.logits))


@dataclass
class Chain:
    """It stands among a recording's calls, and grows for as long as it is the last."""

    rows: int
    phases: list[Phase] = field(default_factory=list)

    @property
    def routing(self) -> Routing | None:
        return next((phase.routing for phase in self.phases if phase.routing), None)

    @property
    def may_begin_norm(self) -> bool:
        return self.phases[-1].adds and not self.phases[-1].norm

    def takes(self, phases: Sequence[Phase]) -> bool:
        fits = len(self.phases) + len(phases) <= MOST_PHASES
        return fits and phases[0].x.rows == self.rows and not (phases[0].routing and self.routing)

    def begin_norm(self, norm: Norm, out: Operand) -> None:
        self.phases[-1] = replace(self.phases[-1], norm=norm, halves=out)
