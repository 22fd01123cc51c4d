"""Shares out the rows that a step has for prompts.

Those with the least left to compute go first. But the oldest is never passed over for long.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.builder import StepBuilder
from shardline.engine.scheduling.cache import Cache
from shardline.engine.scheduling.sequence import Sequence

Chunk = tuple[Sequence, int]

_LOOKAHEAD = 64  # waiting sequences that may pass each other
_PATIENCE = 3  # steps in a row that go to others before the oldest has one
_FEW_ROWS = 128  # cost a GPU about as much as none
_LONG_ROWS = 1024  # take it many times as long as a step of decodes
_MOST_PAUSED = 8  # prompts at hand; with more, throughput is what shortens their wait
_STEPS_PER_STAGE = 4  # over which a pipeline spreads the prompts at hand
_SMALLEST_SHARE = 64  # prompt tokens; a smaller step would cost about as much


class Prompts:
    def __init__(
        self, plan: ReplicaPlan, cache: Cache, waiting: OrderedDict[int, Sequence]
    ) -> None:
        self._plan, self._cache, self._waiting = plan, cache, waiting
        self._usual_rows = plan.usual_step_tokens
        # A step that streams weights takes that long however few prompt tokens it has.
        self._spreads = len(plan.stages) > 1 and not plan.streams
        self._paces = len(plan.stages) == 1 and not plan.streams
        self._passed_over = 0

    def choose(
        self,
        builder: StepBuilder,
        prefilling: list[Sequence],
        ahead: StepBuilder | None,
        decoding: bool,
        admit: Callable[[Sequence], bool],
    ) -> list[Chunk]:
        """`ahead` is the last step in flight, and `decoding` whether any sequence is."""
        rows = self._usual_rows - builder.decode_rows
        outputs = self._plan.limits.outputs - builder.decode_rows
        if rows <= 0 or outputs <= 0:
            return []
        room = self._plan.limits.step_tokens - builder.decode_rows
        if self._spreads:
            rows = min(rows, self._share(prefilling))
        if ahead and self._pauses(builder, prefilling, ahead):
            rows = min(rows, _FEW_ROWS)
            return _take_ends(prefilling, rows, outputs)

        near = list(islice(self._waiting.values(), _LOOKAHEAD)) if self._cache.has_free_slot else []
        ready = [each for each in prefilling + near if each.mask is not None or not each.running]
        oldest = min(ready, key=lambda each: each.number, default=None)
        chunks: dict[Sequence, int] = {}
        arriving = []  # their pages cross the bus beside this step, if it has other work
        for sequence in self._in_turn(prefilling, near, oldest, admit):
            if sequence in chunks or sequence in arriving:
                continue
            if sequence.restored and self._plan.copies_beside:
                sequence.restored = False
                arriving.append(sequence)
                continue
            if not (chunks or decoding) and (wide := self._wide_rows(sequence)) > rows:
                if ahead and ahead.prompt_rows > _FEW_ROWS and self._paces:
                    return []  # whoever comes until then would wait for both
                rows = wide
            if count := chunk_size(sequence, rows, outputs, room):
                chunks[sequence] = count
                rows, room = rows - count, room - count
                outputs -= count if sequence.scoring else 1
            if rows <= 0 or outputs <= 0:
                break
        if not (chunks or builder.decode_rows):
            sizes = ((each, chunk_size(each, rows, outputs, room)) for each in arriving)
            chunks = dict(islice((chunk for chunk in sizes if chunk[1]), 1))
        if chunks:
            # What is left of a step is no turn for a long prompt.
            served = oldest and 2 * chunks.get(oldest, 0) >= min(
                max(chunks.values()), _left(oldest)
            )
            self._passed_over = 0 if served else self._passed_over + 1
        return list(chunks.items())

    def _in_turn(
        self,
        prefilling: list[Sequence],
        near: list[Sequence],
        oldest: Sequence | None,
        admit: Callable[[Sequence], bool],
    ) -> Iterator[Sequence]:
        """Admits each as its turn comes. One that can use another's work lends it its turn."""

        def rank(sequence: Sequence) -> tuple[int, int]:
            if sequence is oldest and self._passed_over >= _PATIENCE:
                return -1, 0
            left = _left(sequence) if sequence.running else self._cache.estimate_rows(sequence)
            return ((left - 1) // _FEW_ROWS).bit_length(), sequence.number

        admits, running = True, list(prefilling)
        for sequence in prefilling:
            self._cache.plan_branches(sequence, near)
        order, seen = sorted(prefilling + near, key=rank), set(near)
        while order:
            for sequence in order:
                if sequence.running:
                    yield sequence
                elif admits and (leader := self._cache.leader(sequence, running)):
                    yield leader
                elif admits := admits and admit(sequence):
                    running.append(sequence)
                    self._cache.plan_branches(sequence, near)
                    yield sequence
            if not (admits and near and self._cache.has_free_slot):
                return
            order = list(islice((s for s in self._waiting.values() if s not in seen), _LOOKAHEAD))
            seen.update(order)

    def _pauses(self, builder: StepBuilder, prefilling: list[Sequence], ahead: StepBuilder) -> bool:
        """Whether this step should be a short one, since the one ahead about ends a long prompt.

        The few rows that it left over then need not wait for another's. And the next long step is
        chosen when it is due, with whatever has come by then.
        """
        if not self._paces or ahead.prompt_rows < _LONG_ROWS:
            return False
        if len(prefilling) + len(self._waiting) > _MOST_PAUSED:
            return False
        ended = [s for s, count in ahead.chunks if count >= _LONG_ROWS and _left(s) <= _FEW_ROWS]
        return bool(ended) and (builder.decode_rows > 0 or any(s in prefilling for s in ended))

    def _wide_rows(self, sequence: Sequence) -> int:
        """What one prompt may take while no stream waits for the step."""
        most, left = self._plan.limits.step_tokens, _left(sequence)
        if self._spreads:
            most = min(
                most, max(self._usual_rows, left // (_STEPS_PER_STAGE * len(self._plan.stages)))
            )
            return most if most > self._usual_rows else 0
        # State is only kept where a chunk ends. Prompts with the same start may be on their way.
        if self._plan.recurrent and not sequence.scheduled and left > 2 * self._usual_rows:
            return 0
        return chunk_size(sequence, most, self._plan.limits.outputs)

    def _share(self, prefilling: list[Sequence]) -> int:
        """A pipeline moves at the pace of its largest step, so prompts are spread over several."""
        spread = _STEPS_PER_STAGE * len(self._plan.stages)
        backlog = sum(each.prefill_end for each in prefilling)
        for sequence in self._waiting.values():
            if backlog >= spread * self._usual_rows:
                break
            backlog += len(sequence.tokens)
        return max(_SMALLEST_SHARE, backlog // spread)


def chunk_size(sequence: Sequence, rows: int, outputs: int, room: int = 0) -> int:
    """To keep a picture whole, it may take more than `rows`, up to `room`."""
    if sequence.mask is None:
        return 0
    end = sequence.snapshot_points[0] if sequence.snapshot_points else sequence.prefill_end
    count = min(end - sequence.scheduled, min(rows, outputs) if sequence.scoring else rows)
    return sequence.album.chunk(sequence.scheduled, count, room) if sequence.album else count


def _left(sequence: Sequence) -> int:
    return sequence.prefill_end - sequence.scheduled


def _take_ends(prefilling: list[Sequence], rows: int, outputs: int) -> list[Chunk]:
    chunks = []
    for sequence in prefilling:
        if (
            outputs > 0
            and _left(sequence) <= rows
            and (count := chunk_size(sequence, rows, outputs))
        ):
            chunks.append((sequence, count))
            rows -= count
            outputs -= count if sequence.scoring else 1
    return chunks
