"""One step as it is put together, and the record of who is owed what from its result."""

from array import array
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from shardline.engine.scheduling.album import Album, places
from shardline.engine.scheduling.sequence import Sequence
from shardline.kernels import records
from shardline.kernels.batch import EDIT, FILTER, LAST_SAMPLE, OUTPUT, REPEAT, SEQUENCE, Batch, Ints
from shardline.kernels.records import Output
from shardline.worker.wire import Step

_pack_sequence = records.packer(records.Sequence).pack
_pack_output = records.packer(Output).pack


class Verification(NamedTuple):
    sequence: Sequence
    turn: int
    draft: list[int]  # which may name tokens that only the device has yet
    output: int  # the first; each drafted token has one more


class StepBuilder:
    """Add the sequences of one row first."""

    def __init__(self) -> None:
        self.after_idling = False  # whether no step was in flight
        self.num_sequences = 0
        self.decode_rows = 0
        self.prompt_rows = 0
        self.chunks: list[tuple[Sequence, int]] = []  # the rows of each
        # Each entry starts with a sequence and its turn.
        self.samples: list[tuple[Sequence, int, int]] = []  # the output
        self.scores: list[tuple[Sequence, int, range]] = []  # the outputs
        self.sums: list[tuple[Sequence, int]] = []  # in the order of `StepResult.sums`
        self.endings: list[tuple[Sequence, int]] = []  # those that end without a sample
        self.verifications: list[Verification] = []
        self.passes: list[Step] = []  # of the drafter
        # A sequence, its turn, and the index of its output in each pass that has one.
        self.drafted: list[tuple[Sequence, int, list[int]]] = []
        self._drafts: list[tuple[Sequence, list[int]]] = []

        self._tokens = array("i")
        self._sequences: list[bytes] = []
        self._pages = array("i")
        self._outputs: list[bytes] = []
        self._edits = bytearray()
        self._filters = bytearray()
        self._repeats = bytearray()
        self._masks: list[bytes] = []
        self._pooled: list[tuple[int, int]] = []
        self._albums: list[tuple[int, Album]] = []  # each with its sequence's index
        self._pictures: list[tuple[int, int, int]] = []
        self._pictured = array("i")

    @property
    def is_plain(self) -> bool:
        """Whether it has only decodes, and no drafts."""
        return not (self.prompt_rows or self.verifications or self.passes)

    def add_decode(self, sequence: Sequence) -> None:
        position, tokens = sequence.scheduled, sequence.tokens
        row = self._add_rows(sequence, 1)
        self._tokens.append(tokens[position] if position < len(tokens) else LAST_SAMPLE)
        self._add_sample(sequence, row, position)
        self.decode_rows += 1

    def add_draft(self, sequence: Sequence, draft: list[int]) -> None:
        """A decode with a draft after it. `finish` lays it out, since it has several rows."""
        self._drafts.append((sequence, draft))
        self.decode_rows += 1 + len(draft)

    def add_settling(self, sequence: Sequence) -> None:
        """Run its last row again, only so that its state takes in all that was accepted."""
        sequence.scheduled -= 1
        sequence.replay -= 1
        self._add_rows(sequence, 1)
        self._tokens.append(sequence.tokens[sequence.scheduled - 1])
        self.decode_rows += 1

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        start, stop = sequence.scheduled, sequence.scheduled + count
        row = self._add_rows(sequence, count)
        self._tokens.extend(sequence.tokens[start:stop])
        self.prompt_rows += count
        self.chunks.append((sequence, count))
        if album := sequence.album:
            for index, own in album.runs(start, stop):
                self._pictures.append((album.id(index), own.start, own.stop))
                first = row + album.pictures[index].start - start
                self._pictured.extend(range(first + own.start, first + own.stop))
        if sequence.scoring:
            # After a pre-emption, some scores are known already.
            missing = range(max(start, len(sequence.scores)), min(stop, len(sequence.tokens) - 1))
            self._add_scores(sequence, row - start, missing)

        last = stop == sequence.prefill_end
        if sequence.request.pooling:
            self._add_pooled(sequence, range(row, row + count), start == 0, last)
        if last and stop < sequence.final_length:
            self._add_sample(sequence, row + count - 1, stop - 1)
        elif last:
            self.endings.append((sequence, sequence.turn))

    def finish(self, moves: Ints, moved: Ints) -> Step:
        for sequence, draft in self._drafts:
            self._add_verification(sequence, draft)
        masks = np.frombuffer(b"".join(self._masks), np.int32)
        batch = Batch(
            tokens=np.frombuffer(self._tokens, np.int32),
            sequences=np.frombuffer(b"".join(self._sequences), SEQUENCE),
            pages=np.frombuffer(self._pages, np.int32),
            outputs=np.frombuffer(b"".join(self._outputs), OUTPUT),
            edits=np.frombuffer(self._edits, EDIT),
            filters=np.frombuffer(self._filters, FILTER),
            repeats=np.frombuffer(self._repeats, REPEAT),
            masks=masks.reshape(len(self._masks), -1 if self._masks else 0),
            moves=moves,
            moved=moved,
        )
        if not self._albums:
            return Step.of(batch, self._pooled, self.passes)
        pictured = np.frombuffer(self._pictured, np.int32)
        batch = replace(batch, places=places(batch.sequences, self._albums), pictured=pictured)
        step = Step.of(batch, self._pooled, self.passes)
        return msgspec.structs.replace(step, pictures=self._pictures)

    def _add_pooled(self, sequence: Sequence, rows: range, first: bool, last: bool) -> None:
        """The chunk may be the prompt's `first`, and its `last`."""
        match sequence.request.pooling:
            case "none":
                sums = [(row, row + 1) for row in rows]
            case "mean":
                sums = [(rows.start, rows.stop)]
            case "cls":
                sums = [(rows.start, rows.start + 1)] * first
            case _:
                sums = [(rows.stop - 1, rows.stop)] * last
        self._pooled += sums
        self.sums += [(sequence, sequence.turn)] * len(sums)

    def _add_verification(self, sequence: Sequence, draft: list[int]) -> None:
        """Each row is sampled as if the draft before it were the sequence's own."""
        position, tokens, repeats = sequence.scheduled, sequence.tokens, sequence.repeats
        row = self._add_rows(sequence, 1 + len(draft), tentative=len(draft))
        self._tokens.extend([tokens[position], *draft])
        self.verifications.append(Verification(sequence, sequence.turn, draft, len(self._outputs)))
        self._add_output(sequence, row, position, sequence.mask)
        sequence.repeats = copy(repeats)
        for place, token in enumerate(draft, 1):
            tokens.append(token)
            mask = sequence.masks_ahead[place - 1] if sequence.constrained else None
            self._add_output(sequence, row + place, position + place, mask)
        if sequence.edits:
            sequence.edits.at(*sequence.text(position))  # which takes the draft out of its counts
        del tokens[position + 1 :]
        sequence.repeats, sequence.verifying = repeats, True

    def _add_rows(self, sequence: Sequence, count: int, tentative: int = 0) -> int:
        record = records.Sequence(
            row=len(self._tokens),
            count=count,
            position=sequence.scheduled,
            slot=sequence.slot,
            pages=len(self._pages),
            replay=sequence.replay,
            tentative=tentative,
        )
        self._sequences.append(_pack_sequence(*record))
        self._pages += sequence.pages
        if sequence.album:
            self._albums.append((self.num_sequences, sequence.album))
        self.num_sequences += 1
        sequence.scheduled += count - tentative
        sequence.replay = 0
        return record.row

    def _add_sample(self, sequence: Sequence, row: int, position: int) -> None:
        self.samples.append((sequence, sequence.turn, len(self._outputs)))
        self._add_output(sequence, row, position, sequence.mask)

    def _add_output(self, sequence: Sequence, row: int, position: int, mask: bytes | None) -> None:
        first_edit = len(self._edits) // EDIT.itemsize
        if sequence.edits:
            self._edits += sequence.edits.at(*sequence.text(position))
        fields, filters = sequence.chain.at(position)
        if filters:
            fields = fields | self._add_filters(sequence, filters, position)
        output = Output(
            row=row,
            position=position,
            slot=sequence.slot,
            edits=first_edit,
            num_edits=len(self._edits) // EDIT.itemsize - first_edit,
            mask=len(self._masks) if mask else -1,
            num_logprobs=sequence.num_logprobs,
            **fields,
        )
        if mask:
            self._masks.append(mask)
        self._outputs.append(_pack_output(*output))

    def _add_filters(self, sequence: Sequence, filters: bytes, position: int) -> dict[str, int]:
        """Returns the fields of `Output` that say where they are."""
        fields = {"filters": len(self._filters) // FILTER.itemsize}
        self._filters += filters
        if sequence.repeats:
            repeats = sequence.repeats.at(*sequence.text(position))
            fields["repeats"] = len(self._repeats) // REPEAT.itemsize
            fields["num_repeats"] = len(repeats)
            self._repeats += repeats.tobytes()
        return fields

    def _add_scores(self, sequence: Sequence, row_shift: int, positions: range) -> None:
        first = len(self._outputs)
        for position in positions:
            output = Output(
                row=position + row_shift,
                position=position,
                forced=sequence.tokens[position + 1],
                num_logprobs=max(sequence.num_logprobs, 0),
            )
            self._outputs.append(_pack_output(*output))
        self.scores.append((sequence, sequence.turn, range(first, len(self._outputs))))
