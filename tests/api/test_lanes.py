"""The order in which waiting work gets a lane's thread."""

import asyncio
import math
import threading
from types import SimpleNamespace

from shardline.gateway.generation import lanes
from shardline.gateway.http.body import MAX_BODY_BYTES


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
