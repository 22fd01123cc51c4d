"""Turns a recording's chains into launches, and gives their mail its places.

Mail is a result that its own chain reads; see `chain.cuh`. It lies in one of three boxes, which
chains use in turn. Each chain empties the next one's box, and may still read the last one's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from shardline.kernels.backend import Router
from shardline.kernels.cuda.chain import MOST_PHASES, MOST_ROWS, Chain, Layout, Phase
from shardline.kernels.cuda.launch import Argument, Call, Launch, Module, round_up
from shardline.kernels.cuda.matrix import TILE_WEIGHTS
from shardline.kernels.cuda.target import Target
from shardline.kernels.cuda.tensors import NO_FLOATS, SPAN, Floats, Operand, Origin, Vector
from shardline.kernels.cuda.tuning import Tuning

_THREADS = 32 * 19
_ROUND = 16 * SPAN  # columns that its warps multiply at once
_MOST_MATRICES = 4
_STATE_BYTES = 256
_BOXES = 3
_NO_MATRIX, _NO_ROUTING = (0,) * 4, (NO_FLOATS, (0,) * 6, 0.0, 0)
_NO_PHASE = (0,) * (25 + len(NO_FLOATS)), (_NO_MATRIX,) * _MOST_MATRICES


def mail_bytes(hidden: int) -> int:
    """A box holds eight rows' experts, if a row's are up to 16 times as wide as the stream."""
    return _STATE_BYTES + _BOXES * (max(hidden, 2048) << 11)


def most_rows_for(hidden: int) -> int:
    """Where long rows of weights leave a quarter of its warps idle, a chain multiplies slowly.
    With more than two tokens, and so more experts, that outweighs the launches that it saves."""
    return 2 if _ROUND < hidden <= 0.75 * round_up(hidden, _ROUND) else MOST_ROWS


@dataclass
class _Box:
    start: int
    size: int = 0
    shifts: dict[Origin, int] = field(default_factory=dict)  # from where a result was recorded
    squares: list[int] = field(default_factory=list)  # by phase

    def take(self, size: int) -> int:
        offset, self.size = self.size, self.size + round_up(size, 256)
        return self.start + offset


class ChainLauncher:
    def __init__(
        self, target: Target, tuning: Tuning, mail: Vector, step: int, most_rows: int
    ) -> None:
        """`mail` has `mail_bytes`, and begins with a `State`."""
        self._target, self._tuning, self.state, self._step = target, tuning, mail.ptr, step
        self._box_bytes = (mail.size - _STATE_BYTES) // _BOXES
        self.most_rows = most_rows

    def launches(self, recorded: Sequence[Call | Chain]) -> list[Call]:
        chains = [each for each in recorded if isinstance(each, Chain)]
        boxes = [self._box(chain, number) for number, chain in enumerate(chains)]
        calls: list[Call] = []
        if boxes and boxes[0].size:
            calls.append(self._launch(Chain(1), [], boxes[0]))
        number = 0
        for each in recorded:
            if not isinstance(each, Chain):
                calls.append(each)
                continue
            number += 1
            calls.append(self._launch(each, boxes[:number], [*boxes, _Box(0)][number]))
        return calls

    def _box(self, chain: Chain, number: int) -> _Box:
        box = _Box(self.state + _STATE_BYTES + number % _BOXES * self._box_bytes)
        read = {value.origin for phase in chain.phases for value in phase.inputs()}
        for phase in chain.phases:
            for result in phase.floats, phase.halves:
                if result and result.origin and result.origin in read:
                    box.shifts[result.origin] = box.take(result.origin.size) - result.pointer
            squares = 4 * chain.rows * round_up(self._target.multiprocessors, 4)
            box.squares.append(box.take(squares) if phase.norm else 0)
        if box.size > self._box_bytes:
            raise ValueError("the model's experts are too wide: set SHARDLINE_CUDA_PORTABLE=1")
        return box

    def _launch(self, chain: Chain, boxes: list[_Box], next_box: _Box) -> Launch:
        """The last of `boxes` is its own."""
        tuning, routing, blocks = self._tuning, chain.routing, self._target.multiprocessors
        matrices = [matrix for phase in chain.phases for matrix in phase.matrices]
        formats = sorted({matrix.format for matrix in matrices}) or ["F16"]
        shared_bytes = min(self._target.shared_bytes, tuning.chain_kilobytes << 10)
        module = Module.of(
            "chain.cu",
            FORMATS=", ".join(formats),
            EXPERTS=routing.logits.width if routing else 1,
            GROUPS=routing.router.groups if routing else 1,
            BIASED=any(m.bias for m in matrices) or any(phase.bias for phase in chain.phases),
            BLOCKS=blocks,
            MOST_PHASES=MOST_PHASES,
            SHARED_BYTES=shared_bytes,
            FLIGHT_BYTES=tuning.chain_flight_kilobytes << 10,
        )
        phases = [
            _phase_argument(phase, formats, boxes, boxes[-1].squares[i], i == chain.routes_before)
            for i, phase in enumerate(chain.phases)
        ]
        routed: Argument = _NO_ROUTING
        if routing:
            logits, router = _floats_argument(routing.logits, boxes), routing.router
            routed = logits, router_argument(router), float(router.scale), self._step
        argument = (
            *(len(phases), chain.rows, self.state, next_box.start, next_box.size, routed, *phases),
            *[_NO_PHASE] * (MOST_PHASES - len(phases)),
        )
        return Launch(module, "chain", (blocks, 1, 1), _THREADS, (argument,), shared_bytes)


def router_argument(router: Router) -> Argument:
    bias, factors = (vector.ptr if vector else 0 for vector in (router.bias, router.factors))
    return bias, router.used, router.sigmoid, router.normalize, factors, router.used_groups


def _phase_argument(
    p: Phase, formats: list[str], boxes: list[_Box], squares: int, routes: bool
) -> Argument:
    matrices: list[Argument] = [_NO_MATRIX] * _MOST_MATRICES
    tiles, first = 0, p.matrices[0]
    for i, m in enumerate(p.matrices):
        tiles += m.row_tiles * (m.groups if p.layout is Layout.BY_HEAD else 1)
        matrices[i] = m.pointer, m.row_tiles, tiles, formats.index(m.format)
    halves: Argument = (0,) * 6
    if p.halves:
        step = round_up(p.head, TILE_WEIGHTS if p.routing else SPAN)
        width = p.halves.width // step * p.head if p.head else p.halves.width
        place = _address(p.halves, boxes), p.halves.stride
        halves = *place, width, p.head, step, 1 / p.halves.scale
    return (
        *(_address(p.x, boxes), p.x.stride, p.x.origin in boxes[-1].shifts, p.x.unfinished),
        *(first.units, p.layout, tiles, p.gated, first.activation, routes, float(p.x.scale)),
        tuple(m.bias.ptr if m.bias else p.bias for m in (first, p.matrices[-1])),
        _floats_argument(p.gate, boxes) if p.gate else NO_FLOATS,
        (_address(p.floats, boxes), p.floats.stride, p.adds) if p.floats else (0, 0, 0),
        halves,
        (p.norm.gain.ptr, squares, float(p.norm.epsilon)) if p.norm else (0, 0, 0),
        tuple(matrices),
    )


def _floats_argument(value: Floats, boxes: list[_Box]) -> Argument:
    return _address(value, boxes), *value.argument[1:]


def _address(value: Floats | Operand, boxes: list[_Box]) -> int:
    if not value.origin:
        return value.pointer
    for age, box in enumerate(reversed(boxes)):
        if value.origin in box.shifts:
            assert age < _BOXES - 1, "its box has been emptied"
            return value.pointer + box.shifts[value.origin]
    return value.pointer
