"""The model's ops. Each allocates its result and appends kernel calls to the program in hand."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

from shardline.kernels.backend import DeltaRule, Frame, Norm, Rope, Router, Scan
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.caches import scratch_pages
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.program import Arena, Program
from shardline.kernels.cpu.structs import (
    BLOCK,
    BLOCK_BYTES,
    CHOICE_BYTES,
    READ_PAST_BYTES,
    Bytes,
    Journal,
    Matrix,
    Pages,
    Picks,
    Slots,
    Tensor,
    Trail,
    Vector,
)

_NO_NORM: tuple[Vector | None, int, float] = (None, 0, 0.0)


class CpuOps:
    """Row counts are read from the step when a call runs, so one recording serves every batch."""

    def __init__(self, library: Library, limits: Limits, threads: int) -> None:
        self._library, self._limits, self._threads = library, limits, threads
        self._arena = Arena(library)
        self._program = Program(library)
        self._angles: dict[Rope, Tensor] = {}
        self._chunk_pages: dict[int, Bytes] = {}  # by the size of a page

    def _record(self, ops: Callable[[], object]) -> Program:
        self._program, self._angles = Program(self._library), {}
        ops()
        self.release()
        return self._program

    def release(self) -> None:
        self._arena.release()

    def look_up(self, frame: Frame, table: Matrix) -> None:
        self._program.add("look_up", frame.hidden, table)

    def add_features(self, frame: Frame, part: int) -> None:
        self._program.add("add_features", frame.hidden, part, self._limits.picture_parts)

    def token_rows(self, frame: Frame, table: Matrix) -> Tensor:
        return self._call("look_up", self._tensor(table.width), table)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm_into(self._like(x), x, norm)

    def gated_norm(self, x: Tensor, norm: Norm, gate: Tensor) -> Tensor:
        return self._norm_into(self._like(x), x, norm, gate)

    def group_norm(self, x: Tensor, norm: Norm, groups: int) -> Tensor:
        each = norm.gain, x.width // groups, float(norm.epsilon)
        return self._call("norm", self._like(x), x, each, Tensor(), x.width)

    def spare_other_rows(self, frame: Frame) -> None:
        """All rows are computed."""

    def norm_outputs(self, frame: Frame, norm: Norm) -> Tensor:
        out = self._tensor(frame.hidden.width, per_output=True)
        return self._norm_into(out, frame.hidden, norm)

    def linear(
        self, x: Tensor, matrices: Sequence[Matrix], biases: Sequence[Vector] | None = None
    ) -> list[Tensor]:
        outs = [self._tensor(matrix.rows, x.per_output) for matrix in matrices]
        projections = zip_longest(outs, matrices, biases or ())
        self._program.add("linear", self._input(x, *matrices), len(outs), *projections)
        return outs

    def add_linear(
        self,
        frame: Frame,
        x: Tensor,
        matrix: Matrix,
        gate: Tensor | None = None,
        bias: Vector | None = None,
        scale: float = 1.0,
    ) -> None:
        x = self._input(x, matrix)
        self._program.add(
            "add_linear", frame.hidden, x, matrix, gate or Tensor(), bias, float(scale)
        )

    def branch_linear(self, frame: Frame, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, [matrix])[0]

    def add_normed(
        self, frame: Frame, branches: Sequence[tuple[Tensor, Norm]], norm: Norm | None, keep: float
    ) -> None:
        each = [(x, _norm(own)) for x, own in branches]
        outer = _norm(norm) if norm else _NO_NORM
        self._program.add("add_normed", frame.hidden, outer, float(keep), len(each), *each)

    def gated_input(
        self, frame: Frame, gate: Matrix, x: Tensor, norm: Norm, rows: Tensor, scale: float
    ) -> Tensor:
        (gates,) = self.linear(replace(frame.hidden), [gate])  # a copy, which gets the blocks
        inputs = gates, x, rows, _norm(norm), float(scale), gate.activation
        return self._call("gated_input", self._like(x), inputs)

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        out = self._tensor(up.rows, x.per_output)
        return self._call("gated_linear", out, self._input(x, gate, up), up, gate)

    def head_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._tensor(matrix.groups * matrix.rows, x.per_output)
        return self._call("head_linear", out, self._input(x, matrix), matrix)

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
        heads, each = [q, k or Tensor(), v or Tensor()], [_NO_NORM] * 3
        for i, norm in enumerate(norms or ()):
            if len(norm.gain.values) > pages.key_width:
                heads[i] = self.norm(heads[i], norm)
            else:
                each[i] = _norm(norm)
        return self._call(
            "rope_store", self._like(q), *heads, *each, self._rope(rope), self._pages(pages)
        )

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
        out = self._tensor(q_latent.width + q_rope.width)
        inputs = q_latent, q_rope, latent, k_rope
        return self._call("latent_store", out, inputs, _norm(norm), self._rope(rope), pages)

    def attend(
        self,
        frame: Frame,
        q: Tensor,
        pages: Pages,
        scale: float,
        gate: Tensor | None = None,
        sinks: Vector | None = None,
    ) -> Tensor:
        out = self._tensor(q.width // pages.key_width * pages.value_width)
        floats = pages.key_width + pages.value_width + 16
        scratch = self._scratch(4 * floats * self._library.constant("attention_queries"))
        work = self._threads, self._per_row(8), scratch
        inputs = q, gate or Tensor(), sinks, self._pages(pages), float(scale)
        return self._call("attend", out, inputs, work)

    def slide(self, frame: Frame, pages: Pages) -> None:
        self._program.add("slide", self._pages(pages))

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
        optional = bias, gates or (Tensor(), Tensor()), journal or Journal()
        return self._call("conv", self._like(x), x, taps, slots, optional)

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
        assert scan.state_size <= 256, "LARGEST_STATE"
        return self._call(
            "scan", self._like(gate), xbc, steps, gate, scan, slots, journal or Journal()
        )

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
        assert rule.size <= 128, "LARGEST_HEAD"
        if rule.size % 16:
            raise ValueError(f"DeltaNet heads of {rule.size} values are not a multiple of 16")
        out = self._tensor(rule.value_heads * rule.size)
        return self._call("delta_rule", out, qkv, beta, alpha, rule, slots, journal or Journal())

    def join_states(
        self,
        frame: Frame,
        table: Matrix,
        norms: tuple[Norm, Norm],
        trail: Trail,
        final: Norm | None,
    ) -> Tensor:
        embedded = self.token_rows(frame, table)
        three = *map(_norm, norms), _norm(final) if final else _NO_NORM
        out = self._tensor(2 * embedded.width)
        return self._call("join_states", out, embedded, frame.hidden, three, trail)

    def keep_states(self, frame: Frame, norm: Norm, trail: Trail) -> None:
        self._program.add("keep_states", frame.hidden, _norm(norm), trail)

    def route(self, frame: Frame, logits: Tensor, router: Router) -> Picks:
        picks = Picks(self._per_row(router.used * CHOICE_BYTES), router.used)
        rules = router.sigmoid, router.bias, router.normalize, float(router.scale)
        self._program.add(
            "route", picks, logits, rules, router.factors, router.groups, router.used_groups
        )
        return picks

    def add_experts(
        self, frame: Frame, x: Tensor, picks: Picks, gate: Matrix, up: Matrix, down: Matrix
    ) -> None:
        self._experts(frame.hidden, x, picks, gate, up, down, adds=True)

    def branch_experts(
        self, frame: Frame, x: Tensor, picks: Picks, gate: Matrix, up: Matrix, down: Matrix
    ) -> Tensor:
        return self._experts(self._like(frame.hidden), x, picks, gate, up, down, adds=False)

    def _experts(
        self,
        out: Tensor,
        x: Tensor,
        picks: Picks,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        adds: bool,
    ) -> Tensor:
        def per_choice(width: int, values: bool, blocks: bool) -> Tensor:
            return Tensor(
                self._per_row(picks.used * width * 4) if values else None,
                self._per_row(picks.used * width // BLOCK * BLOCK_BYTES) if blocks else None,
                width,
            )

        quantized = gate.quantized, up.quantized
        work = (
            per_choice(x.width, not all(quantized), any(quantized)),
            per_choice(up.rows, True, down.quantized),
            per_choice(down.rows, True, False),
            self._per_row(picks.used * CHOICE_BYTES),
        )
        x = self._input(x, gate, up)
        return self._call("experts", out, x, picks, gate, up, down, work, adds)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._program.add("soft_cap", logits, float(cap))

    def sample(self, frame: Frame, logits: Tensor) -> None:
        self._program.add("sample", logits, self._scratch(16 * (logits.width + 128)))

    def _call(self, op: str, out: Tensor, *arguments: object) -> Tensor:
        self._program.add(op, out, *arguments)
        return out

    def _norm_into(self, out: Tensor, x: Tensor, norm: Norm, gate: Tensor | None = None) -> Tensor:
        return self._call("norm", out, x, _norm(norm), gate or Tensor(), len(norm.gain.values))

    def _per_row(self, size: int, per_output: bool = False) -> Bytes:
        rows = self._limits.outputs if per_output else self._limits.step_tokens
        return self._arena.take(rows * size)

    def _tensor(self, width: int, per_output: bool = False) -> Tensor:
        return Tensor(self._per_row(4 * width, per_output), None, width, per_output)

    def _like(self, x: Tensor) -> Tensor:
        return self._tensor(x.width, x.per_output)

    def _scratch(self, size: int) -> tuple[Bytes, int]:
        stride = -(-size // 64) * 64  # threads share no cache line
        return self._arena.take(self._threads * stride), stride

    def _input(self, x: Tensor, *matrices: Matrix) -> Tensor:
        """`x`, rounded to 8 bits as well if these matrices need that and no earlier one did."""
        if x.blocks is None and any(matrix.quantized for matrix in matrices):
            x.blocks = self._per_row(x.width // BLOCK * BLOCK_BYTES, x.per_output)
            self._program.add("quantize", x)
        return x

    def _pages(self, pages: Pages) -> Pages:
        """Windows share the scratch for long chunks, which outlives `release`."""
        if not pages.window:
            return pages
        size = pages.heads * PAGE_TOKENS * (pages.key_bytes + pages.value_bytes)
        if size not in self._chunk_pages:
            total = scratch_pages(self._limits.step_tokens) * size + READ_PAST_BYTES
            self._chunk_pages[size] = self._library.reserve(total)
        return replace(pages, scratch=self._chunk_pages[size])

    def _rope(self, rope: Rope) -> tuple[Tensor, bool, float, int]:
        """All layers share one table of the step's angles, which outlives `release`."""
        if rope not in self._angles:
            memory = self._library.reserve(self._limits.step_tokens * 2 * max(rope.pairs, 1) * 4)
            angles = Tensor(memory, None, 2 * rope.pairs)
            self._angles[rope] = self._call(
                "angles", angles, rope.frequencies, float(rope.magnitude), rope.sections
            )
        return self._angles[rope], rope.adjacent, float(rope.temperature), rope.period


def _norm(norm: Norm) -> tuple[Vector, int, float]:
    return norm.gain, len(norm.gain.values), float(norm.epsilon)
