"""Adds a step's decodes, with drafts where those pay, and judges the drafts afterwards.

A drafted token is kept exactly when it equals the model's own draw, so drafts change no reply.

On a single stage, the drafter's passes and their verification are one step. Where the engine or
another stage must know the tokens first, the passes are a step of their own.
"""

import random
from typing import NamedTuple

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.builder import StepBuilder, Verification
from shardline.engine.scheduling.controller import Controller, Offer
from shardline.engine.scheduling.keys import pages_for
from shardline.engine.scheduling.pool import Pool
from shardline.engine.scheduling.proposers import Drafter, Ngrams, Proposer
from shardline.engine.scheduling.sequence import Sequence
from shardline.engine.statistics import Counters
from shardline.kernels.batch import NO_TOKEN, PAGE_TOKENS
from shardline.model.drafter import MOST_DRAFTING
from shardline.worker.wire import StepResult

_NOTHING = Offer([], [])


class _Choice(NamedTuple):
    known: dict[Sequence, list[int]]  # drafts
    wanted: dict[Sequence, int]  # lengths, of the drafter


class Speculator:
    def __init__(self, plan: ReplicaPlan, pool: Pool, counters: Counters) -> None:
        settings = plan.speculation
        self._pool, self._counters = pool, counters
        self._most, self._imposed = settings.most, settings.imposed
        self.imposes = bool(settings.imposed)
        self._single = len(plan.stages) == 1
        self._most_decodes = MOST_DRAFTING if settings.most else 0
        self._rows = min(plan.usual_step_tokens, plan.limits.outputs) - 1  # one is for a prompt
        self._controller = Controller(plan)
        self._drafter = settings.drafting and Drafter(settings.drafting, plan.limits, pool)
        ngrams = Ngrams(settings.ngram_most) if settings.ngram_most else None
        self._proposers: list[Proposer] = [each for each in (ngrams, self._drafter) if each]
        self._dice = random.Random(0)

    def waits(self, ahead: StepBuilder, running: list[Sequence]) -> bool:
        """Whether a single stage's next step is better built once the one in flight is back."""
        if not (self._single and self._most):
            return False
        if ahead.verifications or ahead.drafted:
            return True
        if len(running) > self._most_decodes:
            return False
        decodes = [s for s in running if s.scheduled >= s.prefill_end and s.mask is not None]
        return any(self._choose(decodes, self._rows - len(decodes), early=True))

    def add(self, builder: StepBuilder, decodes: list[Sequence], crowded: bool) -> None:
        """If the pool is `crowded`, drafts take no further pages."""
        known: dict[Sequence, list[int]] = {}
        if 0 < len(decodes) <= self._most_decodes and all(map(_is_current, decodes)):
            known, wanted = self._choose(decodes, self._rows - builder.decode_rows - len(decodes))
            if self._drafter and wanted:
                apart = not self._single or any(each.needs_tokens for each in wanted)
                if apart and any(each.by_drafter or _has_new_page(each) for each in decodes):
                    wanted = {}  # a step of the model is due first
                drafts = self._drafter.add_passes(builder, wanted) if wanted else {}
                if apart and drafts:
                    for sequence in drafts:
                        sequence.verifying = True
                    return
                known |= drafts
        if self._drafter and not builder.passes:
            self._drafter.rest()
        if not crowded and len(decodes) <= self._most_decodes:
            self._reserve(decodes)
        for sequence in decodes:
            if draft := known.get(sequence):
                builder.add_draft(sequence, draft)
            else:
                builder.add_decode(sequence)
            if sequence.draft:
                sequence.draft = []
                sequence.by_drafter &= bool(draft)

    def draft_to_mask(self, sequence: Sequence, running: int) -> list[int]:
        if not sequence.draft and running <= self._most_decodes:
            offer = self._offer(sequence, self._proposers[:1])
            if offer.tokens:
                (length,) = self._controller.choose([offer], 1, self._rows, trips=0)
                sequence.draft = offer.tokens[:length]
        return sequence.draft

    def take(self, builder: StepBuilder, result: StepResult, seconds: float) -> list[Sequence]:
        """Returns the sequences that now have a draft of the drafter's to verify."""
        if not self._most:
            return []
        if not builder.prompt_rows and len(builder.samples) <= self._most_decodes:
            trips = self._single and builder.after_idling
            work = self._controller.work(builder.decode_rows, len(builder.passes), trips)
            self._controller.learn(work, seconds)
        verified, waiting = {each.sequence: each for each in builder.verifications}, []
        for sequence, turn, outputs in builder.drafted:
            if sequence.turn == turn:
                draft = [max(made[i], 0) for made, i in zip(result.drafts, outputs, strict=False)]
                sequence.by_drafter = True
                if sequence in verified:
                    verified[sequence].draft[:] = draft
                else:
                    sequence.draft, sequence.verifying = draft, False
                    waiting.append(sequence)
        return waiting

    def judge(self, verification: Verification, result: StepResult) -> list[int]:
        """The tokens that a verification yields: the accepted ones, and one more."""
        sequence, _, draft, first = verification
        drawn = result.tokens[first : first + len(draft) + 1]
        accepted = 0
        while accepted < len(draft) and self._keeps(sequence, accepted, draft, drawn):
            accepted += 1
        if self._drafter and sequence.by_drafter:
            self._drafter.learn(sequence, len(draft), accepted)
        sequence.verifying = sequence.by_drafter = False
        counters = self._counters
        counters.drafts += 1
        counters.draft_tokens += len(draft)
        counters.accepted_tokens += accepted
        counters.accepted_by_place += [0] * (self._most - len(counters.accepted_by_place))
        for place in range(accepted):
            counters.accepted_by_place[place] += 1
        return [*draft[:accepted], drawn[accepted]]

    def _keeps(self, sequence: Sequence, place: int, draft: list[int], drawn: list[int]) -> bool:
        """Chance never ends a reply: the request may have banned that token."""
        if self._imposed and drawn[place] != NO_TOKEN and draft[place] not in sequence.stop_tokens:
            return self._dice.random() < self._imposed[place]
        return draft[place] == drawn[place]

    def _choose(self, decodes: list[Sequence], room: int, early: bool = False) -> _Choice:
        """If it is `early`, a token is still on its way, and to wait for it costs a trip too."""
        offers = [self._offer(each, self._proposers) for each in decodes]
        choice = _Choice({}, {})
        if not any(offer.chances for offer in offers):
            return choice
        if self._imposed:
            share = max(room, 0) // len(decodes)
            lengths = [min(len(offer.chances), share) for offer in offers]
        else:
            # The trip is paid for already if some sequence cannot look ahead anyway.
            trips = int(self._single and all(s.looks_ahead and not s.by_drafter for s in decodes))
            if early and all(offer.tokens is not None for offer in offers):
                offers, trips = [_after_one(offer) for offer in offers], 2 * trips
            lengths = self._controller.choose(offers, len(decodes), room, trips)
        for sequence, offer, length in zip(decodes, offers, lengths, strict=True):
            if length and offer.tokens is None:
                choice.wanted[sequence] = length
            elif length and offer.tokens:
                choice.known[sequence] = offer.tokens[:length]
        return choice

    def _offer(self, sequence: Sequence, proposers: list[Proposer]) -> Offer:
        """The best, among drafts that end within the reply and within the pages that it holds."""
        end = min(sequence.final_length - 1, len(sequence.pages) * PAGE_TOKENS)
        most = min(end - sequence.scheduled - 1, len(self._imposed) or self._most)
        if most <= 0 or (self._imposed and sequence.constrained):
            return _NOTHING
        is_masked = sequence.constrained and sequence.mask is not None
        if is_masked and sequence.draft:
            most = min(most, len(sequence.masks_ahead))
        if self._drafter and sequence.by_drafter:
            return Offer(self._drafter.chances(min(most, len(sequence.draft))), sequence.draft)
        offers = [proposer.offer(sequence, most) for proposer in proposers]
        if is_masked and not sequence.draft:  # the grammar has not seen the text's draft
            offers = [offer for offer in offers if offer.tokens is None]
        if self._imposed and offers:
            return self._filled(sequence, offers[-1], most)
        return max(offers, key=_first_chance, default=_NOTHING)

    @staticmethod
    def _filled(sequence: Sequence, offer: Offer, most: int) -> Offer:
        """Random text has no repeats, so any of its tokens stand in for a match."""
        if offer.tokens is None:
            return offer
        start = sequence.scheduled * most % len(sequence.tokens)
        filler = sequence.tokens[start : start + most].tolist() * most
        return Offer([1.0] * most, (offer.tokens or filler)[:most])

    def _reserve(self, decodes: list[Sequence]) -> None:
        """Pages for the drafts of the next step. This step's moves clear them."""
        for sequence in decodes:
            end = min(sequence.scheduled + 2 * (self._most + 1), sequence.final_length - 1)
            missing = pages_for(end) - len(sequence.pages)
            if 0 < missing <= self._pool.free - len(decodes):
                sequence.pages.extend(self._pool.take(missing))


def _is_current(sequence: Sequence) -> bool:
    return sequence.scheduled < len(sequence.tokens)


def _has_new_page(sequence: Sequence) -> bool:
    """If so, what it held may still have to leave for the host, which only such a step sees to."""
    return sequence.scheduled == (len(sequence.pages) - 1) * PAGE_TOKENS


def _after_one(offer: Offer) -> Offer:
    """What a match is worth if its first token is the one on its way."""
    if len(offer.chances) < 2 or not offer.tokens:
        return _NOTHING
    first, second, *rest = offer.chances
    return Offer([first * second, *rest], offer.tokens[1:])


def _first_chance(offer: Offer) -> float:
    return offer.chances[0] if offer.chances else 0.0
