"""One step as it is put together, and the record of who is owed what from its result."""

import struct
from array import array

from shardline.engine.scheduling.sequence import Sequence
from shardline.kernels.batch import LAST_SAMPLE, OUTPUT
from shardline.worker.wire import Step

_pack_output = struct.Struct("".join(OUTPUT[name].char for name in OUTPUT.names or ())).pack
_NEUTRAL_SAMPLER = (0, 0.0, 0, 1.0, 0.0, 1.0, 0.0, 0.0)


class StepBuilder:
    """Add the sequences of one row first."""

    def __init__(self) -> None:
        self.num_sequences = 0
        self.decode_rows = 0
        self.prompt_rows = 0
        # Each entry starts with a sequence and its turn.
        self.samples: list[tuple[Sequence, int, int]] = []  # the output
        self.scores: list[tuple[Sequence, int, range]] = []  # the outputs
        self.sums: list[tuple[Sequence, int]] = []  # in the order of `StepResult.sums`
        self.endings: list[tuple[Sequence, int]] = []  # those that end without a sample

        self._tokens = array("i")
        self._sequences: list[int] = []
        self._pages = array("i")
        self._outputs: list[bytes] = []
        self._edits = array("i")
        self._masks: list[bytes] = []
        self._pooled: list[tuple[int, int]] = []

    def add_decode(self, sequence: Sequence) -> None:
        position, tokens = sequence.scheduled, sequence.tokens
        row = self._add_rows(sequence, 1)
        self._tokens.append(tokens[position] if position < len(tokens) else LAST_SAMPLE)
        self._add_sample(sequence, row, position)
        self.decode_rows += 1

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        start, stop = sequence.scheduled, sequence.scheduled + count
        row = self._add_rows(sequence, count)
        self._tokens.extend(sequence.tokens[start:stop])
        self.prompt_rows += count
        if sequence.scoring:
            # After a pre-emption, some scores are known already.
            missing = range(max(start, len(sequence.scores)), min(stop, len(sequence.tokens) - 1))
            self._add_scores(sequence, row - start, missing)

        last = stop == sequence.prefill_end
        pooling = sequence.request.pooling
        if pooling == "mean" or (pooling and last):
            self._pooled.append((row if pooling == "mean" else row + count - 1, row + count))
            self.sums.append((sequence, sequence.turn))
        if last and stop < sequence.final_length:
            self._add_sample(sequence, row + count - 1, stop - 1)
        elif last:
            self.endings.append((sequence, sequence.turn))

    def finish(self, slot_copies: bytes) -> Step:
        return Step(
            self._tokens.tobytes(),
            array("i", self._sequences).tobytes(),
            self._pages.tobytes(),
            slot_copies,
            b"".join(self._outputs),
            self._edits.tobytes(),
            self._masks,
            self._pooled,
        )

    def _add_rows(self, sequence: Sequence, count: int) -> int:
        row = len(self._tokens)
        self._sequences += (row, count, sequence.scheduled, sequence.slot, len(self._pages))
        self._pages += sequence.pages
        self.num_sequences += 1
        sequence.scheduled += count
        return row

    def _add_sample(self, sequence: Sequence, row: int, position: int) -> None:
        edits, num_edits, mask = 0, 0, -1
        if sequence.edits:
            words = sequence.edits.at(sequence.tokens, position)
            edits, num_edits = len(self._edits) // 3, len(words) // 3
            self._edits += words
        if sequence.mask:
            mask = len(self._masks)
            self._masks.append(sequence.mask)
        self.samples.append((sequence, sequence.turn, len(self._outputs)))
        rest = (*sequence.sampler, edits, num_edits, mask, sequence.num_logprobs)
        self._outputs.append(_pack_output(row, position, sequence.slot, -1, *rest))

    def _add_scores(self, sequence: Sequence, row_shift: int, positions: range) -> None:
        first = len(self._outputs)
        rest = (*_NEUTRAL_SAMPLER, 0, 0, -1, max(sequence.num_logprobs, 0))
        self._outputs += [
            _pack_output(position + row_shift, position, -1, sequence.tokens[position + 1], *rest)
            for position in positions
        ]
        self.scores.append((sequence, sequence.turn, range(first, len(self._outputs))))
