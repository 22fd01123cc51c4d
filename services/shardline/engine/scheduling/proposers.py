"""Where drafts come from: the sequence's own text, an MTP block, or a draft model."""

from array import array
from dataclasses import replace
from typing import Protocol

import numpy as np

from shardline.engine.plan import Drafting
from shardline.engine.scheduling.album import Album, places
from shardline.engine.scheduling.builder import StepBuilder
from shardline.engine.scheduling.controller import Offer
from shardline.engine.scheduling.pool import Pool
from shardline.engine.scheduling.sequence import Sequence
from shardline.kernels import records
from shardline.kernels.batch import OUTPUT, PAGE_TOKENS, REMEMBERED, SEQUENCE, Batch, Limits
from shardline.model.drafter import CATCH_UP_ROWS
from shardline.worker.wire import Step

# The drafter draws with the request's own noise, so that equal logits give equal tokens.
_SHARED_FIELDS = ("seed", "temperature", "top_k", "top_p", "min_p")
_HOPE, _LEARNING = 0.75, 0.04
_RECOVERY = 0.0005  # toward the hope in each step without it, so that a poor drafter is tried again


class Proposer(Protocol):
    def offer(self, sequence: Sequence, most: int) -> Offer:
        """Of at most so many tokens, to follow the last that is known."""


class Ngrams:
    def __init__(self, most: int) -> None:
        self._most = most

    def offer(self, sequence: Sequence, most: int) -> Offer:
        tokens, chances = sequence.matches.propose(sequence.text()[0], min(most, self._most))
        return Offer(chances, tokens)


class Drafter:
    """Each pass drafts one token, which the next finds on the device.

    A block has seen all that the model has. A draft model catches up only when it is wanted.
    """

    def __init__(self, drafting: Drafting, limits: Limits, pool: Pool) -> None:
        self._drafting, self._slots, self._pool = drafting, limits.slots, pool
        self._most_rows = min(CATCH_UP_ROWS, limits.step_tokens)
        self._chance = _HOPE

    def offer(self, sequence: Sequence, most: int) -> Offer:
        room = self._drafting.context - sequence.scheduled
        if self._drafting.recurrent and (sequence.followed or 0) > sequence.scheduled:
            room = 0  # its state is past this position
        return Offer([self._chance] * min(most, self._drafting.most, room))

    def chances(self, count: int) -> list[float]:
        return [self._chance] * count

    def learn(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        if sequence.followed == sequence.scheduled and not self._drafting.recurrent:
            # It has run all of its draft but the last token.
            self._note(sequence, sequence.followed, sequence.followed + min(accepted, drafted - 1))
        for place in range(min(accepted + 1, drafted)):
            self._chance += _LEARNING * ((place < accepted) - self._chance)

    def rest(self) -> None:
        self._chance += _RECOVERY * max(_HOPE - self._chance, 0)

    def add_passes(
        self, builder: StepBuilder, wanted: dict[Sequence, int]
    ) -> dict[Sequence, list[int]]:
        """Returns the drafts as placeholders. A sequence that is still catching up has none."""
        passes = [_Pass(self._drafting.is_block) for _ in range(max(wanted.values()))]
        drafts: dict[Sequence, list[int]] = {}
        room = self._most_rows
        for sequence in sorted(wanted, key=lambda each: each.scheduled - self._seen(each)):
            start, position = self._seen(sequence), sequence.scheduled
            stop = min(position + 1, start + room)
            if stop <= start or (stop == start + 1 and len(passes[0].tokens) > len(drafts)):
                break  # a sequence of one row may not follow a longer one
            room -= stop - start
            last = self._drafting.vocab - 1
            passes[0].add(
                sequence, start, [min(each, last) for each in sequence.tokens[start:stop]]
            )
            self._note(sequence, start, stop)
            if stop <= position:
                break
            cells = [sequence.slot + self._slots * (1 + i) for i in range(wanted[sequence])]
            drafts[sequence] = draft = [REMEMBERED - cell for cell in cells]
            outputs = []
            for place, cell in enumerate(cells):
                if place:
                    unsure = place * self._drafting.recurrent
                    passes[place].add(sequence, position + place, [draft[place - 1]], unsure)
                outputs.append(passes[place].sample(sequence, position + place, cell))
            builder.drafted.append((sequence, sequence.turn, outputs))
        builder.passes = [each.step() for each in passes if each.tokens]
        return drafts

    def _seen(self, sequence: Sequence) -> int:
        if self._drafting.is_block:
            return sequence.scheduled
        if sequence.followed is None:
            sequence.followed = 0
            for page in () if self._drafting.recurrent else sequence.pages:
                if page not in self._pool.followed:
                    break
                sequence.followed += PAGE_TOKENS
        return min(sequence.followed, sequence.scheduled)

    def _note(self, sequence: Sequence, start: int, stop: int) -> None:
        if not self._drafting.is_block:
            sequence.followed = stop
            self._pool.followed.update(sequence.pages[start // PAGE_TOKENS : stop // PAGE_TOKENS])


class _Pass:
    def __init__(self, sees_pictures: bool) -> None:
        """To a draft model, a picture is only the tokens that hold its place."""
        self._sees_pictures = sees_pictures
        self.tokens: list[int] = []
        self._sequences: list[records.Sequence] = []
        self._pages = array("i")
        self._outputs: list[records.Output] = []
        self._albums: list[tuple[int, Album]] = []

    def add(self, sequence: Sequence, position: int, tokens: list[int], unsure: int = 0) -> None:
        """`unsure` counts the drafted tokens so far, which its recurrent state must not keep."""
        place = len(self.tokens), len(tokens), position, sequence.slot, len(self._pages)
        if sequence.album:
            self._albums.append((len(self._sequences), sequence.album))
        self._sequences.append(records.Sequence(*place, max(unsure - 1, 0), unsure))
        self.tokens += tokens
        self._pages += sequence.pages

    def sample(self, sequence: Sequence, position: int, cell: int) -> int:
        """At the last row. Returns the output's index."""
        fields = sequence.chain.at(position).fields
        shared = {name: fields[name] for name in _SHARED_FIELDS if name in fields}
        self._outputs.append(records.Output(len(self.tokens) - 1, position, cell, **shared))
        return len(self._outputs) - 1

    def step(self) -> Step:
        batch = Batch(
            np.array(self.tokens, np.int32),
            np.array(self._sequences, SEQUENCE),
            np.frombuffer(self._pages, np.int32),
            np.array(self._outputs, OUTPUT),
        )
        if self._albums and self._sees_pictures:
            batch = replace(batch, places=places(batch.sequences, self._albums))
        return Step.of(batch, [])
