"""Pictures through the scheduler, on a stand-in whose tokens depend on every row's pixels."""

import random
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from shardline.engine.request import Picture, Request, Sampling
from shardline.model import projector_source
from shardline.model.projector_source import Projector
from shardline.worker.wire import Step
from tests.engine.simulation import SHORT, VOCAB, Device, Replica, expected_tokens, make_plan

PLACEHOLDER, MOST_ROWS = 3, 42
GRIDS = [(1, 1), (1, 3), (2, 2), (4, 5), (5, 4), (6, 7)]
ROW = 100  # row r of picture n stands in a history as ROW * (n + 1) + r


def grid_of(number):
    return GRIDS[number % len(GRIDS)]


def request_of(parts, max_tokens=4, **fields):
    """A part is a list of tokens, or a picture's number."""
    prompt, pictures = [], []
    for part in parts:
        if isinstance(part, int):
            pictures.append(Picture(len(prompt), grid_of(part), (1, 1), *[bytes([part])] * 2))
            part = [PLACEHOLDER] * pictures[-1].rows
        prompt += part
    return Request(prompt, max_tokens, pictures=tuple(pictures), **fields)


def expected(request):
    prompt = list(request.prompt)
    for picture in request.pictures:
        first = ROW * (picture.pixels[0] + 1)
        prompt[picture.start : picture.stop] = range(first, first + picture.rows)
    return expected_tokens(msgspec.structs.replace(request, prompt=prompt))


def places_of(history, whole):
    """As the models define them, row by row."""
    places, time = [], 0
    for index, value in enumerate(history):
        number, row = divmod(value, ROW)
        down, across = grid_of(number - 1) if number else (1, 1)
        row *= number > 0
        sight = index + (down * across - row if whole else 1)
        places.append((time, time + row // across, time + row % across, sight))
        time += max(down, across) * (row + 1 == down * across)
    return places


class Seeing(Device):
    """Its tower takes three slices."""

    def __init__(self, plan):
        super().__init__(plan)
        self.held, self.begun, self.histories = {}, None, []
        run = self.contents.run

        def noted(batch, tokens):
            self.histories = list(run(batch, tokens))
            return self.histories

        self.contents.run = noted

    def encode(self, work):
        for id in work.dropped:
            del self.held[id]
        if work.pixels:
            self.begun = [work.id, work.pixels[0], 3]
        assert self.begun[0] == work.id
        self.begun[2] -= 1
        if not self.begun[2]:
            self.held[work.id] = self.begun[1]
        projector = self.plan.projector
        assert sum(np.prod(grid_of(n)) for n in self.held.values()) <= projector.held_rows
        return not self.begun[2]

    def run(self, step):
        batch = step.batch()
        tokens = batch.tokens.copy()
        tokens[batch.pictured] = [
            ROW * (self.held[id] + 1) + row for id, *own in step.pictures for row in range(*own)
        ]
        result = super().run(Step.of(replace(batch, tokens=tokens), step.pooled))
        for record, history in zip(batch.sequences.tolist(), self.histories, strict=True):
            row, count, position, *_ = record
            wanted = places_of(history.tolist(), self.plan.projector.whole)[position:]
            plain = [(p, p, p, p + 1) for p in range(position, position + count)]
            assert (batch.places[row : row + count].tolist() or plain) == wanted
            assert wanted[-1][-1] == len(history), "a chunk ends inside a whole picture"
        return result


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(projector_source, "_LEAST_HELD_ROWS", 0)


def replica_of(whole=False, **sizes):
    plan = make_plan(**sizes, projector=Projector(Path(), "", MOST_ROWS, whole=whole))
    replica = Replica(plan)
    replica.device = Seeing(plan)
    return replica


def words(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def random_request(rng, pasts):
    parts = list(rng.choice(pasts)[: rng.randrange(6)])
    for _ in range(rng.randrange(3)):
        number = rng.randrange(12)
        # Text may hold the very tokens that a picture would.
        lookalike = [PLACEHOLDER] * int(np.prod(grid_of(number)))
        parts.append(rng.choice([number, number, number, lookalike]))
        parts += [words(rng.choice([1, 5, 20]), rng.randrange(2))] * rng.randrange(2)
    if parts and isinstance(parts[-1], int) and rng.random() < 0.3:
        parts[-1] = (parts[-1] + len(GRIDS)) % 12  # its twin
    parts.append(words(rng.choice([1, 9, 30]), rng.randrange(2)))
    sampling = Sampling(
        repeat_penalty=rng.choice([1.0, 1.5]),
        repeat_last_n=rng.choice([9, -1]),
        dry_multiplier=rng.choice([0, 1]),
        dry_base=1.0625,
        dry_penalty_last_n=30,
    )
    fields = {"sampling": sampling, "cache_prompt": rng.random() < 0.9}
    request = request_of(parts, rng.choice([1, 3, 30]), **fields)
    pasts.append([*parts, expected(request)])
    return request


def test_a_reply_to_a_picture_has_its_places_with_three_steps_in_flight():
    replica, request = replica_of(device="CUDA0"), request_of([words(5), 1, words(9)], 40)
    replica.seconds = SHORT
    replica.add(0, request)
    while len(replica.news[0].tokens) < 20:
        replica.launch()
        replica.land()
    assert len(replica.steps) == 2
    replica.finish()
    assert replica.news[0].tokens == expected(request)


@pytest.mark.parametrize("seed", range(12))
def test_every_request_gets_the_tokens_of_its_own_pictures(seed):
    rng, whole = random.Random(seed), seed % 2 == 1
    sizes = {
        "stages": rng.choice([1, 2]),
        "pages": rng.choice([28, 60]),
        "running": 4,
        "step_tokens": rng.choice([MOST_ROWS + 4, 200] if whole else [8, 33, 200]),
        "snapshots": (None, 1, 6)[seed // 2 % 3],
        "host_pages": rng.choice([0, 100]),
    }
    replica, live, pasts, finished = replica_of(whole, **sizes), {}, [[]], 0
    arrivals = list(range(40))
    while arrivals or live:
        event = rng.random()
        if event < 0.1 and arrivals:
            id = arrivals.pop()
            live[id] = (random_request(rng, pasts), [])
            replica.add(id, *live[id])
        elif 0.1 < event < 0.105 and live:
            replica.scheduler.cancel(id := rng.choice(list(live)))
            del live[id]
        elif 0.105 < event < 0.108:
            lost, replica = replica, replica_of(whole, **sizes)
            for place, (id, (request, emitted)) in enumerate(live.items()):
                emitted += lost.news[id].tokens
                replica.add(id, request, emitted, alone=place == 1)
        elif replica.steps:
            replica.land()
        replica.launch()
        for id in [id for id in live if replica.news[id].finish]:
            request, emitted = live.pop(id)
            assert emitted + replica.news[id].tokens == expected(request)
            finished += 1
        assert replica.steps or not live, "requests wait, and nothing runs"
    replica.audit()
    assert finished > 25


KINDS = pytest.mark.parametrize(
    ("whole", "snapshots"), [(False, None), (False, 8), (True, 8)], ids=["pages", "state", "whole"]
)


@KINDS
@pytest.mark.parametrize("question", [2, 40])
def test_a_conversation_encodes_its_picture_once(whole, snapshots, question):
    """Even once the stage has dropped its rows, and though the next turn rewrites the reply."""
    replica, parts = replica_of(whole, snapshots=snapshots), [words(6), 5, words(question)]
    first = replica.run(request_of(parts))
    replica.run(request_of([11, 17, 23, words(3)], cache_prompt=False))
    request = request_of([*parts, words(30, 1)])
    second = replica.run(request)
    assert (first.cached_tokens, replica.counters.pictures) == (0, 1 + 3)
    assert second.cached_tokens >= 6 + MOST_ROWS and second.tokens == expected(request)


@KINDS
def test_questions_about_one_picture_share_its_encoding(whole, snapshots):
    replica = replica_of(whole, snapshots=snapshots)
    requests = [request_of([words(9), 5, words(30, seed)]) for seed in range(4)]
    for id, request in enumerate(requests):
        replica.add(id, request)
    replica.finish()
    assert [news.tokens for news in replica.news.values()] == list(map(expected, requests))
    assert replica.counters.pictures == 1
    assert min(replica.news[id].cached_tokens for id in (1, 2, 3)) >= 48


@KINDS
def test_another_picture_of_the_same_size_never_hits(whole, snapshots):
    replica = replica_of(whole, snapshots=snapshots)
    for number in (5, 11):
        request = request_of([words(20), number, words(40)])
        news = replica.run(request)
    assert news.cached_tokens <= 16 and news.tokens == expected(request)


def test_rows_are_shared_only_where_pages_would_be():
    replica, parts = replica_of(), [2, words(3)]
    for fields in ({}, {}, {"cache_scope": b"other"}, {"cache_prompt": False}):
        replica.run(request_of(parts, **fields))
    assert replica.counters.pictures == 3


def test_a_stream_goes_on_between_the_towers_slices():
    replica = replica_of()
    replica.add(0, Request(words(5), 100))
    replica.add(1, request_of([5, words(3)]))
    counts = []
    while not replica.counters.pictures:
        replica.launch()
        counts += [len(replica.news[0].tokens)] * bool(replica.steps[0].tower)
        replica.land()
    assert len(counts) == 3 and counts[0] < counts[1] < counts[2]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (request_of([2, [1]], score_prompt=True), "cannot be scored"),
        (Request([1], 0, pooling="rank"), "encoder's head"),
    ],
)
def test_what_cannot_be_computed_is_an_error(request_, cause):
    scheduler = replica_of().scheduler
    scheduler.add(0, request_, [], 0.0)
    assert cause in scheduler.take_updates()[0].error and scheduler.schedule(0.0) is None
