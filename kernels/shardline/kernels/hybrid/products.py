"""Products with host matrices. Either the rows go to the CPU, or the matrix to the card."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from shardline.kernels.cuda.grids import DIRECT_TOKENS
from shardline.kernels.cuda.matrix import Matrix
from shardline.kernels.cuda.picks import Picks
from shardline.kernels.cuda.products import Products
from shardline.kernels.cuda.recorder import Recorder
from shardline.kernels.cuda.tensors import Arena, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.hybrid.errands import Errands
from shardline.kernels.hybrid.matrix import HostMatrix
from shardline.kernels.hybrid.streaming import Streamer, expert_batches

T = TypeVar("T")

# These bound the pinned memory of errands, however slow the bus is.
_MOST_CPU_ROWS, _MOST_CPU_ROWS_PER_MATRIX = 1024, 128


class HybridProducts(Products):
    def __init__(
        self, recorder: Recorder, tuning: Tuning, errands: Errands, streamer: Streamer | None
    ) -> None:
        super().__init__(recorder, tuning)
        self._errands, self._streamer = errands, streamer
        # The rows through one matrix that take the CPU as long as the matrix takes to cross the
        # bus. Until it is known, both ways are recorded, so that the scratch will do for either.
        self.crossover: float | None = None

    def linear(
        self, x: Operand, matrices: Sequence[Matrix], arena: Arena, whole: bool = False
    ) -> list[Floats]:
        on_card = super().linear
        if not _any_on_host(*matrices):
            return on_card(x, matrices, arena, whole)

        def on_cpu() -> list[Floats]:
            away = [(m, _room(arena, x.rows, m)) for m in matrices if isinstance(m, HostMatrix)]
            here = [m for m in matrices if not isinstance(m, HostMatrix)]
            self._errands.linear(x, away, of_outputs=whole)
            sent = (out for _, out in away)
            own = iter(on_card(x, here, arena, whole) if here else ())
            self._recorder.catch_up()
            return [next(sent if isinstance(m, HostMatrix) else own) for m in matrices]

        if whole:  # the head, which a step's few outputs never pay for bringing over
            return on_cpu()
        return self._either(x.rows, 1, on_cpu, lambda s: on_card(x, s.fetch(matrices), arena))

    def add_in_place(self, x: Operand, matrix: Matrix, hidden: Floats) -> bool:
        return not _any_on_host(matrix) and super().add_in_place(x, matrix, hidden)

    def gated(self, x: Operand, gate: Matrix, up: Matrix) -> Operand:
        on_card = super().gated
        if not _any_on_host(gate, up):
            return on_card(x, gate, up)

        def on_cpu() -> Operand:
            return self._gate(x, gate, *self.linear(x, [gate, up], self._recorder.arena))

        return self._either(x.rows, 1, on_cpu, lambda s: on_card(x, *s.fetch([gate, up])))

    def by_head(self, x: Floats | Operand, matrix: Matrix) -> Floats | Operand:
        on_card = super().by_head
        if not isinstance(matrix, HostMatrix):
            return on_card(x, matrix)

        def on_cpu() -> Floats | Operand:
            out = self._recorder.arena.floats(x.rows, matrix.groups * matrix.rows)
            self._errands.by_head(x, matrix, out)
            self._recorder.catch_up()
            return out if isinstance(x, Floats) else self._recorder.operand(out)

        return self._either(x.rows, 1, on_cpu, lambda s: on_card(x, *s.fetch([matrix])))

    def expert_results(
        self, x: Operand, picks: Picks, stacks: Sequence[Matrix], arena: Arena
    ) -> Floats | Operand:
        if _any_on_host(*stacks):
            return arena.floats(x.rows, stacks[-1].rows, picks.used)
        return super().expert_results(x, picks, stacks, arena)

    def experts(
        self,
        x: Operand,
        picks: Picks,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        out: Floats | Operand,
    ) -> None:
        if _any_on_host(gate, up, down):
            assert isinstance(out, Floats)
            operands = x, picks, gate, up, down, out
            on_cpu = partial(self._experts_on_cpu, *operands)
            streamed = partial(self._experts_streamed, *operands)
            self._either(x.rows, picks.used / gate.groups, on_cpu, streamed)
        else:
            super().experts(x, picks, gate, up, down, out)

    def _experts_on_cpu(
        self, x: Operand, picks: Picks, gate: Matrix, up: Matrix, down: Matrix, out: Floats
    ) -> None:
        """The last errand stays out, so that a shared expert runs meanwhile."""
        away = [m for m in (gate, up, down) if isinstance(m, HostMatrix)]
        if len(away) == 3:
            self._errands.experts(x, picks, away, out)
        elif isinstance(down, HostMatrix):
            self._errands.routed(self._inner_apart(x, picks, gate, up), picks, [(down, out)])
        else:
            self._routed(self._inner_apart(x, picks, gate, up), picks, [down], out)

    def _experts_streamed(
        self,
        x: Operand,
        picks: Picks,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        out: Floats,
        streamer: Streamer,
    ) -> None:
        inner = self._inner(x, gate.rows, picks.used)
        for some in expert_batches(gate, up):
            self._routed(x, replace(picks, experts=some), streamer.fetch([gate, up], some), inner)
        for some in expert_batches(down):
            self._routed(inner, replace(picks, experts=some), streamer.fetch([down], some), out)

    def _inner_apart(self, x: Operand, picks: Picks, gate: Matrix, up: Matrix) -> Operand:
        """The experts' activations, with each product made where its matrix is."""
        pairs, unweighted = picks.used * x.rows, replace(picks, weights=0)
        if not _any_on_host(gate, up):
            inner = self._inner(x, gate.rows, picks.used)
            self._routed(x, picks, [gate, up], inner)
            return inner
        products = [(m, _room(self._recorder.arena, pairs, m)) for m in (gate, up)]
        away = [(m, out) for m, out in products if isinstance(m, HostMatrix)]
        self._errands.routed(x, unweighted, away)
        for matrix, out in products:
            if not isinstance(matrix, HostMatrix):
                self._routed(x, unweighted, [matrix], out)
        self._recorder.catch_up()
        return self._gate(x, gate, *(out for _, out in products))

    def _either(
        self, rows: int, share: float, on_cpu: Callable[[], T], streamed: Callable[[Streamer], T]
    ) -> T:
        """`share` of the rows go through each of a matrix's groups."""
        if self._streamer is None or rows <= DIRECT_TOKENS:
            return on_cpu()
        if rows <= _MOST_CPU_ROWS and rows * share <= _MOST_CPU_ROWS_PER_MATRIX:
            if self.crossover is None:
                on_cpu()
            elif rows * share <= self.crossover:
                return on_cpu()
        return streamed(self._streamer)


def _any_on_host(*matrices: Matrix) -> bool:
    return any(isinstance(matrix, HostMatrix) for matrix in matrices)


def _room(arena: Arena, rows: int, matrix: Matrix) -> Floats:
    return arena.floats(rows, matrix.padded_rows).columns(0, matrix.rows)
