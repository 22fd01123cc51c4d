"""The residual stream. Products are added to it by a chain, or else by the norm that comes next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardline.kernels.backend import Norm
from shardline.kernels.cuda.launch import Argument, Module, ceil_div, round_up
from shardline.kernels.cuda.recorder import ROWS, Recorder
from shardline.kernels.cuda.tensors import NO_FLOATS, NO_OPERAND, Arena, Floats, Operand

_MOST_ADDENDS = 2
_NO_ADDEND = (NO_FLOATS, NO_FLOATS, 0.0)


class _Normed(NamedTuple):
    """The arguments of `Backend.add_normed`."""

    branches: Sequence[tuple[Floats, Norm]]
    norm: Norm | None
    keep: float


class Residual:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._addends: list[Argument] = []
        self._normed: _Normed | None = None  # never beside addends
        self.arena = Arena()  # of the addends, which must outlive the recorder's own
        self.unfinished = Arena()  # of the last norm that a chain began
        self._has_units = False  # whether the recording has had a norm that chains can go by

    def begin(self) -> None:
        self._has_units = False

    def operand(self, x: Floats, norm: Norm, is_hidden: bool) -> Operand:
        """The norm of `x`, for products. A chain that has just made `x` goes on with that."""
        recorder = self._recorder
        chain, pending = recorder.maker_of(x), is_hidden and self._normed
        if chain and not pending and (self._has_units or not is_hidden):
            self.unfinished.release()
            arena = self.unfinished if is_hidden else recorder.arena
            out = replace(arena.operand(x.rows, x.width), unfinished=True)
            chain.narrow(out, norm)
            return out
        out, units = recorder.new_operand(x.rows, x.width), 0
        if recorder.chains and recorder.is_chained(x.rows) and is_hidden and not pending:
            units, self._has_units = recorder.chains.state, True
        self.norm(x, norm, out, is_hidden=is_hidden, units=units)
        return out

    def make_room(self, hidden: Floats) -> None:
        """Call this before taking an addend's memory from `arena`."""
        if self._normed or len(self._addends) == _MOST_ADDENDS:
            self.settle(hidden)

    def add(self, value: Floats | Operand, gate: Floats | None = None, rows: int = 0) -> None:
        """`gate` is released scratch by the time that it is read. It survives because only the
        norm's result is written before then, over the previous norm's. Halves are parts of so many `rows`."""
        if isinstance(value, Operand):
            parts = value.pointer, value.stride, value.rows // rows, rows * value.stride, 0
            self._addends.append((parts, NO_FLOATS, float(value.scale)))
        else:
            self._addends.append((value.argument, gate.argument if gate else NO_FLOATS, 0.0))

    def add_normed(
        self,
        hidden: Floats,
        branches: Sequence[tuple[Floats, Norm]],
        norm: Norm | None,
        keep: float,
    ) -> None:
        self.settle(hidden)
        self._normed = _Normed(branches, norm, keep)

    def normed_floats(self, x: Floats, norm: Norm) -> Floats:
        """Of rows other than the stream's."""
        out = self._recorder.arena.floats(x.rows, x.width)
        self.norm(x, norm, out, is_hidden=False)
        return out

    def settle(self, hidden: Floats) -> None:
        if self._addends or self._normed:
            self.norm(hidden, None, None)

    def norm(
        self,
        x: Floats,
        norm: Norm | None,
        out: Floats | Operand | None,
        *,
        is_hidden: bool = True,
        of_outputs: bool = False,
        units: int = 0,
    ) -> None:
        addends, normed = [], None
        if is_hidden:
            self._recorder.catch_up()
            addends, self._addends = self._addends, []
            normed, self._normed = self._normed, None
            self.arena.release()
        rows = out.rows if out else x.rows
        # Few rows are bound by latency, and many by how many blocks fit.
        threads = min(round_up(x.width // 4, 32), 1024 if rows <= 256 else 256)
        if normed:
            assert not isinstance(out, Floats) and not of_outputs
            self._launch_normed(x, normed, norm, out, threads)
            return
        self._recorder.launch(
            ROWS,
            "rms_norm",
            (rows, 1, 1),
            threads,
            out.argument if isinstance(out, Operand) else NO_OPERAND,
            out.pointer if isinstance(out, Floats) else 0,
            x.argument,
            *[*addends, _NO_ADDEND, _NO_ADDEND][:_MOST_ADDENDS],
            *((norm.gain.ptr, x.width, float(norm.epsilon)) if norm else (0, x.width, 0.0)),
            self._recorder.step if of_outputs else 0,
            units,
            shared_bytes=8 * x.width,
        )

    def _launch_normed(
        self, x: Floats, normed: _Normed, norm: Norm | None, out: Operand | None, threads: int
    ) -> None:
        fours = ceil_div(x.width, 4 * threads)
        macros = {"THREADS": threads, "FOURS": fours, "BRANCHES": len(normed.branches)}
        module = Module.of("add_normed.cu", **macros, OUTER=normed.norm is not None)
        branches = [(value.argument, _argument(own)) for value, own in normed.branches]
        branches += [(NO_FLOATS, _argument(None))] * (_MOST_ADDENDS - len(branches))
        self._recorder.launch(
            *(module, "add_normed", (x.rows, 1, 1), threads, out.argument if out else NO_OPERAND),
            *(x.pointer, x.width, *branches, _argument(normed.norm), float(normed.keep)),
            _argument(norm),
        )


def _argument(norm: Norm | None) -> Argument:
    return (norm.gain.ptr, float(norm.epsilon)) if norm else (0, 0.0)
