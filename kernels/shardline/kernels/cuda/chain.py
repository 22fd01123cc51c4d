"""Products of few rows that follow each other, as one launch of `chain.cu` will run them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from shardline.kernels.backend import Norm, Router
from shardline.kernels.cuda.matrix import Matrix
from shardline.kernels.cuda.tensors import Floats, Operand

MOST_ROWS, MOST_PHASES = 8, 10


class Layout(IntEnum):
    """As in `chain.cuh`."""

    PLAIN = 0
    BY_HEAD = 1
    EACH_EXPERT = 2
    ALL_EXPERTS = 3


@dataclass(frozen=True)
class Routing:
    """Picks that have yet to be made, by a chain or by `router.py`."""

    logits: Floats
    router: Router


@dataclass(frozen=True)
class Phase:
    """One product. Beside floats, the halves are their first columns, or the `norm` of those."""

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
    head: int = 0  # so many halves start a span, or with a `routing` a tile

    def inputs(self) -> Iterator[Floats | Operand]:
        yield self.x
        if self.gate:
            yield self.gate
        if self.routing:
            yield self.routing.logits

    def reads(self, other: "Phase") -> bool:
        made = {result.origin for result in (other.floats, other.halves) if result} - {None}
        return any(value.origin in made for value in self.inputs())


@dataclass
class Chain:
    """It stands among a recording's calls, and grows for as long as it is the last."""

    rows: int
    phases: list[Phase] = field(default_factory=list)

    @property
    def routing(self) -> Routing | None:
        return next((phase.routing for phase in self.phases if phase.routing), None)

    @property
    def routes_before(self) -> int | None:
        """The first phase that comes after the router's."""
        routed = [phase for phase in self.phases if phase.routing]
        if not routed:
            return None
        return max((i + 1 for i, p in enumerate(self.phases) if routed[0].reads(p)), default=0)

    def takes(self, phases: Sequence[Phase]) -> bool:
        fits = len(self.phases) + len(phases) <= MOST_PHASES
        return fits and phases[0].x.rows == self.rows and not (phases[0].routing and self.routing)

    def add(self, phase: Phase) -> None:
        """Each half of a shared expert goes before that of the routed ones, and so fills a wait."""
        place = len(self.phases)
        if place and self.phases[-1].layout is Layout.ALL_EXPERTS:
            layouts = [each.layout for each in self.phases]
            early = layouts.index(Layout.EACH_EXPERT if phase.gated else Layout.ALL_EXPERTS)
            place = place if any(map(phase.reads, self.phases[early:])) else early
        self.phases.insert(place, phase)

    def may_narrow(self, x: Floats) -> bool:
        """Whether the last phase has made `x`, and can write it as halves too."""
        last = self.phases[-1]
        if last.halves or not last.floats or x.bias:
            return False
        return (x.origin, x.pointer) == (last.floats.origin, last.floats.pointer)

    def narrow(self, out: Operand, norm: Norm | None = None, head: int = 0) -> None:
        self.phases[-1] = replace(self.phases[-1], halves=out, norm=norm, head=head)
