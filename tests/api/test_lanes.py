"""Which work needs a lane's thread, and the order in which it gets one."""

import asyncio
import json
import math
import threading
from types import SimpleNamespace

import pytest

from shardline.gateway.generation import lanes
from shardline.gateway.http.body import MAX_BODY_BYTES, is_slight


def test_large_work_lets_smaller_work_pass_but_not_for_long(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, thread_time=lambda: 0)
    monkeypatch.setattr(lanes, "time", clock)
    lane, order = lanes.Lane("test", 1, math.inf, 1), []
    arrivals = [(0, MAX_BODY_BYTES), (0, 1 << 20), (1, 100), (25, 10)]

    async def queue_up():
        is_open = threading.Event()
        turns = [asyncio.create_task(lane.run(lambda _: is_open.wait(), 0, is_last=True))]
        for second, size in arrivals:
            await asyncio.sleep(0)
            clock.monotonic = lambda second=second: second
            work = lane.run(lambda _, size=size: order.append(size), size, is_last=True)
            turns.append(asyncio.create_task(work))
        await asyncio.sleep(0)
        is_open.set()
        await asyncio.gather(*turns)

    asyncio.run(queue_up())
    assert order == [100, 1 << 20, MAX_BODY_BYTES, 10]


@pytest.mark.parametrize(
    ("body", "slight"),
    [
        ({"prompt": "x" * 8000}, True),
        ({"model": "a", "prompt": [128000] * 8000, "max_tokens": 1}, True),
        ({"prompt": [[31999] * 2048] * 2}, True),
        ({"prompt": [1] * 9000}, False),
        ({"prompt": "1, " * 3000}, False),
        ({"prompt": '"' + "1, " * 3000 + '"'}, False),
        ({"prompt": [*["a"] * 200, "1" * 9000]}, False),
        ({"prompt": [1] * 3000, "logit_bias": [[1, False]] * 2000}, False),
    ],
    ids=["text", "ids", "two", "many ids", "digits", "quoted", "after strings", "biases"],
)
def test_only_ids_may_make_a_body_long_and_still_need_no_lane(body, slight):
    assert is_slight(bytearray(json.dumps(body).encode())) == slight
