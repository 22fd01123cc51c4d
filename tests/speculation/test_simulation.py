"""Seeded runs with drafts: arrivals, cancellations, pre-emptions and lost epochs."""

import random
from dataclasses import replace
from functools import cache

import pytest

from shardline.engine.plan import Speculation
from tests.engine.simulation import SHORT, VOCAB, Replica, expected_tokens, make_plan
from tests.engine.test_simulation import check, random_request
from tests.speculation.scripted import Script, dictate


@pytest.mark.parametrize("seed", range(12))
def test_drafts_change_no_reply_and_nothing_leaks(seed):
    rng = random.Random(seed)
    plan = make_plan(
        stages=(1, 3)[seed % 2],
        pages=rng.choice([12, 20, 60]),
        running=rng.choice([1, 3, 8]),
        outputs=32,
        step_tokens=rng.choice([33, 200]),
        snapshots=(None, 1, 4)[seed % 3],
        host_pages=rng.choice([0, 20, 200]),
        device=rng.choice(["CPU", "CUDA0"]),
        speculation=Speculation(7),
    )
    plan = replace(plan, limits=replace(plan.limits, drafts=7))
    requests, histories = [], [[]]
    reply = cache(lambda index: [max(token, 0) for token in expected_tokens(requests[index])])

    def start():
        replica = Replica(plan, SHORT)
        dictate(replica.scheduler, Script(lambda r: reply(requests.index(r)), VOCAB, seed=seed))
        return replica

    replica, live, masks, accepted = start(), {}, [], 0
    while len(requests) < 50 or live or replica.steps:
        event = rng.random()
        if event < 0.2 and len(requests) < 50:
            requests.append(random_request(rng, histories))
            live[len(requests)] = requests[-1], []
            replica.add(len(requests), requests[-1])
        elif 0.2 < event < 0.21 and live:
            replica.scheduler.cancel(id := rng.choice(list(live)))
            del live[id]
        elif 0.21 < event < 0.214:
            lost, replica, masks = replica, start(), []
            accepted += lost.counters.accepted_tokens
            for place, (id, (request, emitted)) in enumerate(live.items()):
                emitted += lost.news[id].tokens
                replica.add(id, request, emitted, alone=place == 1)
        elif event > 0.7 and masks:
            replica.scheduler.set_mask(masks.pop(0), b"", [b""] * rng.randrange(8))
        elif replica.steps:
            for id in replica.land():
                replica.scheduler.draft_to_mask(id)
                masks.append(id)
        replica.launch()
        replica.audit()
        for id in [id for id in live if replica.news[id].finish]:
            check(*live.pop(id), replica.news[id])
    assert accepted + replica.counters.accepted_tokens > 100
    assert replica.scheduler.load.kv_tokens == 0
