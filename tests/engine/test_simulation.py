"""Seeded runs of arrivals, cancellations, pre-emptions and lost epochs."""

import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from shardline.engine.request import Constraint, Request, Sampling
from tests.engine.simulation import POISON, SHORT, VOCAB, Replica, expected_tokens, make_plan, score


def random_request(rng, histories, plain=0.0):
    """So large a share is `plain`: long replies whose sampling does not look back."""
    prompt = list(rng.choice(histories)[: rng.randrange(90)]) if rng.random() < 0.7 else []
    prompt += rng.choices(range(VOCAB), k=rng.randrange(1, 40))
    prompt += prompt[-9 : -rng.choice([6, 9])]
    kind = rng.random()
    if kind < 0.08:
        return Request(prompt, 0, pooling=rng.choice(["none", "mean", "cls", "last"]))
    if kind < 0.12:
        return Request([*prompt, POISON, *[1] * 20], 5, score_prompt=rng.random() < 0.5)
    request = Request(
        prompt,
        rng.choice([0, 1, 2, 20, 60]),
        Sampling(
            seed=rng.randrange(3),
            repeat_penalty=rng.choice([1.0, 1.5]),
            repeat_last_n=rng.choice([0, 1, 2, 9, -1]),
            logit_bias=rng.choice([{}, {3: 1.0, 7: -2.0}]),
            dry_multiplier=rng.choice([0, 0, 1]),
            dry_base=1.0625,
            dry_allowed_length=rng.choice([1, 2, 2]),
            dry_penalty_last_n=30,
        ),
        stop_tokens=rng.choice([[], [0]]),
        constraint=Constraint("") if rng.random() < 0.15 else None,
        num_logprobs=rng.choice([None, 0]),
        score_prompt=rng.random() < 0.1,
        cache_prompt=rng.random() < 0.9,
    )
    if kind > 1 - plain:
        sampling = replace(request.sampling, repeat_penalty=1.0, dry_multiplier=0)
        request = replace(request, max_tokens=60, sampling=sampling, constraint=None)
    histories.append(prompt + expected_tokens(request))
    return request


def check(request, emitted, news):
    prompt = request.prompt
    if POISON in prompt:
        assert (news.finish, news.tokens) == ("error", [])
        return
    tokens = expected_tokens(request)
    assert emitted + news.tokens == tokens
    assert news.finish == ("stop" if tokens and tokens[-1] in request.stop_tokens else "length")
    whole = prompt + tokens
    scores = [score(whole[:i], whole[i]) for i in range(1, len(whole))]
    if request.num_logprobs is not None:
        assert [each.chosen for each in news.logprobs] == scores[len(prompt + emitted) - 1 :]
    scored = request.score_prompt and not emitted
    assert [each.chosen for each in news.prompt_logprobs] == scores[: (len(prompt) - 1) * scored]
    if request.pooling:
        rows = [sum(prompt[: i + 1]) for i in range(len(prompt))]
        pooled = {"none": rows, "mean": [np.mean(rows)], "cls": rows[:1], "last": rows[-1:]}
        assert np.frombuffer(news.embedding, np.float32) == pytest.approx(pooled[request.pooling])


@pytest.mark.parametrize("seed", range(24))
def test_every_request_gets_its_own_tokens_and_nothing_leaks(seed):
    rng = random.Random(seed)
    plan = make_plan(
        stages=(1, 1, 2, 4)[seed % 4],
        pages=rng.choice([12, 20, 60]),
        running=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([8, 33, 200]),
        snapshots=(None, 0, 1, 4, None, 4)[seed // 4 % 6],
        state_pages=rng.choice([1, 3]),
        host_pages=rng.choice([0, 3, 20, 200]),
        device=rng.choice(["CPU", "CUDA0"]),
        doubtful_snapshots=rng.choice([None, 2]),
        shared_step_tokens=rng.choice([None, 8]),
    )
    simulate(rng, plan)


@pytest.mark.parametrize("seed", range(4))
def test_a_third_step_in_flight_changes_no_reply_and_nothing_leaks(seed):
    rng = random.Random(seed)
    plan = make_plan(
        pages=(14, 60)[seed % 2],
        running=rng.choice([3, 8]),
        step_tokens=rng.choice([33, 200]),
        host_pages=rng.choice([0, 20]),
        device="CUDA0",
    )
    assert simulate(rng, plan, SHORT, arriving=0.025, plain=0.6)[3] > 100


def simulate(rng, plan, seconds=0.002, arriving=0.15, plain=0.0):
    """Returns how many turns had each number of steps in flight."""
    replica, live, masks, histories = Replica(plan, seconds), {}, [], [[]]
    arrivals, finished, depths = iter(range(70)), 0, Counter()
    for turn in range(100_000):
        event = rng.random()
        if event < arriving and (id := next(arrivals, None)) is not None:
            live[id] = (random_request(rng, histories, plain), [])
            replica.add(id, *live[id])
        elif 0.15 < event < 0.155 and live:
            id = rng.choice(list(live))
            replica.scheduler.cancel(id)
            del live[id]
        elif 0.155 < event < 0.157:
            lost, replica, masks = replica, Replica(plan, seconds), []
            for place, (id, (request, emitted)) in enumerate(live.items()):
                emitted += lost.news[id].tokens
                replica.add(id, request, emitted, alone=place == 1)
        elif event > 0.7 and masks:
            replica.scheduler.set_mask(masks.pop(0), b"")
        elif replica.steps:
            masks += replica.land()
        replica.launch()
        replica.audit()
        depths[len(replica.steps)] += 1
        for id in [id for id in live if replica.news[id].finish]:
            check(*live.pop(id), replica.news[id])
            finished += 1
        if turn > 150 / arriving and not live:
            break
    assert not live
    assert finished > 30
    assert next(arrivals, None) is None
    load = replica.scheduler.load
    assert (load.running, load.waiting, load.kv_tokens) == (0, 0, 0)
    return depths
