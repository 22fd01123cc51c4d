"""When a third step is in flight."""

from dataclasses import replace

import pytest

from shardline.engine.plan import Speculation
from shardline.engine.request import Request, Sampling
from shardline.kernels.batch import LAST_SAMPLE
from tests.engine.simulation import SHORT, VOCAB, Replica, expected_tokens, make_plan
from tests.engine.test_scheduler import text
from tests.engine.timed import Card, play, strangers
from tests.speculation.scripted import Script, dictate


def depths(replica, steps):
    """The steps in flight after each of so many results."""
    seen = []
    for _ in range(steps):
        replica.launch()
        seen.append(len(replica.steps))
        replica.land()
    return seen


def streaming(seconds=SHORT, **plan):
    replica = Replica(make_plan(**{"device": "CUDA0", **plan}), seconds)
    replica.add(0, Request(text(5), 200, Sampling(logit_bias={3: 1.0})))
    depths(replica, 20)
    replica.launch()
    return replica


def test_short_steps_get_a_third_until_they_grow_long():
    replica = streaming()
    assert [step.batch().tokens.tolist() for step in replica.steps] == [[LAST_SAMPLE]] * 3
    replica.seconds = 0.005
    assert depths(replica, 8)[3:] == [2] * 5
    replica.seconds = SHORT
    replica.finish()
    assert len(replica.news[0].tokens) == replica.counters.steps == 200


@pytest.mark.parametrize(
    "change", [{"seconds": 0.0016}, {"device": "CPU"}, {"snapshots": 2}], ids=str
)
def test_others_keep_two(change):
    assert set(depths(streaming(**change), 60)) == {2}


def test_results_that_come_in_bunches_do_not_pass_for_short_steps():
    replica, seen = streaming(0.002), []
    for replica.seconds in [0.004, 0.0] * 20:
        seen += depths(replica, 1)
    assert set(seen) == {2}


@pytest.mark.parametrize(
    "sampling", [Sampling(repeat_penalty=1.5), Sampling(dry_multiplier=1)], ids=["penalty", "dry"]
)
def test_a_sequence_that_looks_back_is_in_every_step_and_keeps_them_at_two(sampling):
    replica, request = streaming(), Request(text(5, 1), 30, sampling)
    replica.add(1, request)
    assert depths(replica, 32) == [3, *[2] * 31]
    assert replica.news[1].tokens == expected_tokens(request)[:29]
    assert depths(replica, 4)[-1] == 3


def test_a_prompt_waits_for_one_more_step_and_then_goes_as_ever():
    def rows(replica):
        replica.add(1, Request(text(100, 1), 1))
        sizes = []
        while not replica.news[1].finish:
            sizes.append(len(replica.steps[0].batch().tokens))
            replica.land()
            replica.launch()
        return sizes

    assert rows(streaming(step_tokens=32)) == [1, *rows(streaming(0.002, step_tokens=32))]


def test_a_reply_that_stops_leaves_the_same_pages_to_its_next_turn():
    def hit(seconds, length):
        replica, request = Replica(make_plan(device="CUDA0"), seconds), Request(text(length), 60)
        stop = list(dict.fromkeys(expected_tokens(request)))[15]
        reply = replica.run(Request(text(length), 60, stop_tokens=[stop])).tokens
        following = Request(text(length) + reply + text(20), 3)
        news = replica.run(following)
        assert news.tokens == expected_tokens(following)
        return news.cached_tokens, replica.counters.steps

    for length in range(1, 33):
        cached, steps = hit(0.002, length)
        assert hit(SHORT, length) == (cached, steps + 1)


def test_drafts_still_get_their_turn():
    plan = make_plan(device="CUDA0", outputs=32, speculation=Speculation(7))
    replica = Replica(replace(plan, limits=replace(plan.limits, drafts=7)), SHORT)
    request = Request(text(5), 80)
    reply = expected_tokens(request)
    replica.add(0, request)
    dictate(replica.scheduler, Script(lambda _: reply, VOCAB, lengths=[0]))
    assert depths(replica, 20)[-1] == 3
    dictate(replica.scheduler, Script(lambda _: reply, VOCAB, wrong=0, lengths=[7]))
    replica.finish()
    assert replica.news[0].tokens == reply and replica.counters.accepted_tokens > 40


def test_a_card_that_is_quicker_than_the_trip_to_the_engine_stays_busy():
    card = Card(0.00065, 0.06)
    figures = play(make_plan(device="CUDA0"), card, [strangers(0, 8, 1000, 1)])
    assert figures.seconds < 1.02 * 1000 * card.seconds(1)
