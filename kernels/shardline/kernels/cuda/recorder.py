"""Collects the calls that ops make, and owns the scratch that those calls use."""

from dataclasses import replace
from typing import cast

from shardline.kernels.cuda.chain import Chain, Phase
from shardline.kernels.cuda.chain_launches import ChainLauncher
from shardline.kernels.cuda.launch import Argument, Call, Launch, Module, ceil_div
from shardline.kernels.cuda.target import Target
from shardline.kernels.cuda.tensors import Arena, Floats, Operand
from shardline.kernels.cuda.tuning import Tuning

ROWS = Module.of("rows.cu")
_THREADS = 256


class Recorder:
    def __init__(
        self, target: Target, step: int, tuning: Tuning, chains: ChainLauncher | None = None
    ) -> None:
        self.target, self.chains = target, chains
        self.step = step  # the address of the Step
        self.arena = Arena()
        self._least_wide_rows = tuning.wide_least_tokens
        self.calls: list[Call | Chain] = []
        self.postponed: list[Call] = []  # until `catch_up`, which comes before their results' use

    def launch(
        self,
        module: Module,
        kernel: str,
        grid: tuple[int, int, int],
        threads: int,
        *arguments: Argument,
        shared_bytes: int = 0,
        needs_cache: bool = False,
    ) -> None:
        shape = grid, threads, arguments, shared_bytes, needs_cache
        self.calls.append(Launch(module, kernel, *shape))

    def by_fours(self, kernel: str, x: Floats | Operand, *arguments: Argument) -> None:
        """Launch a kernel of `rows.cu` that has a thread per four values of `x`."""
        self.launch(
            ROWS, kernel, (x.rows, ceil_div(x.width, 4 * _THREADS), 1), _THREADS, *arguments
        )

    def is_wide(self, rows: int) -> bool:
        """Whether products of this many rows go to `wide_product.cu`."""
        return self.target.warpgroups and rows >= self._least_wide_rows

    def is_chained(self, rows: int) -> bool:
        """Whether they go to `chain.cu`."""
        return self.chains is not None and rows <= self.chains.most_rows

    def maker_of(self, x: Floats) -> Chain | None:
        """The chain that has just made `x`, if it can write it as halves too."""
        chain = self._open_chain()
        return chain if chain and chain.may_narrow(x) else None

    def chain(self, *phases: Phase) -> None:
        """These stay in one launch."""
        chain = self._open_chain()
        if not (chain and chain.takes(phases)):
            self.calls.append(chain := Chain(phases[0].x.rows))
        for phase in phases:
            chain.add(phase)

    def new_operand(self, rows: int, width: int) -> Operand:
        return self.arena.operand(rows, width, wide=self.is_wide(rows))

    def operand(self, x: Floats | Operand, heads: int = 1, scale: float = 1.0) -> Operand:
        """`x` in the form that products read, with each head at the start of a span."""
        if isinstance(x, Operand):
            return x
        head = Operand(0, x.rows, x.width // heads)
        out = replace(self.new_operand(x.rows, heads * head.stride), scale=scale)
        # Not the stream, which has no origin: `out` may overlap what was last added to it.
        if x.origin and (chain := self.maker_of(x)):
            chain.narrow(out, head=head.width)
        else:
            self.by_fours("narrow", x, out.argument, x.argument, x.width, head.width, 1 / scale)
        return out

    def catch_up(self) -> None:
        self.calls += self.postponed
        self.postponed.clear()

    def take(self) -> list[Call]:
        calls, self.calls = self.calls, []
        return self.chains.launches(calls) if self.chains else cast(list[Call], calls)

    def _open_chain(self) -> Chain | None:
        return last if self.calls and isinstance(last := self.calls[-1], Chain) else None
