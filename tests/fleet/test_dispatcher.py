"""Routing, replay and slow readers, against replicas that only record what they are sent."""

import asyncio
import copy

from shardline.engine.messages import Cancel, Submit
from shardline.engine.request import Request, Update
from shardline.fleet.dispatcher import Dispatcher
from shardline.fleet.stream import MAX_BACKLOG


class Inbox(list):
    def send(self, message):
        self.append(copy.deepcopy(message))


def ready(dispatcher, replica, capacity=8):
    inbox = Inbox()
    dispatcher.replica_ready(replica, inbox, capacity)
    return inbox


def read(stream):
    return asyncio.run(anext(stream))


def prompt(seed, length=64):
    return [seed] * length


def test_a_replay_continues_the_same_stream():
    dispatcher = Dispatcher()
    old = ready(dispatcher, 0)
    stream = dispatcher.submit(Request(prompt(1), 9))
    dispatcher.deliver({old[0].id: Update([5, 6], cached_tokens=16, queue_seconds=0.5)})
    dispatcher.replica_lost(0)
    (replay,) = ready(dispatcher, 0)
    assert (replay.emitted, replay.alone) == ([5, 6], False)
    dispatcher.deliver({old[0].id: Update([99])})  # late news from the lost epoch
    dispatcher.deliver({replay.id: Update([7], cached_tokens=0, queue_seconds=9, finish="stop")})
    assert read(stream) == Update([5, 6, 7], cached_tokens=16, queue_seconds=0.5, finish="stop")
    assert (len(dispatcher), dispatcher.replays) == (0, 1)


def test_suspects_are_tried_one_at_a_time_and_only_the_guilty_fails():
    dispatcher = Dispatcher()
    ready(dispatcher, 0)
    innocent, guilty, later = (dispatcher.submit(Request(prompt(i), 9)) for i in range(3))
    dispatcher.replica_lost(0)
    assert len(ready(dispatcher, 0)) == 3
    dispatcher.replica_lost(0)
    for _ in range(2):
        inbox = ready(dispatcher, 0)
        while (trial := inbox[-1]).request != guilty.request:
            assert trial.alone
            dispatcher.deliver({trial.id: Update([4])})
        dispatcher.replica_lost(0)
    assert [(each.emitted, each.alone) for each in ready(dispatcher, 0)] == [([4], False)] * 2
    assert read(guilty).finish == "error"
    assert read(innocent).finish is read(later).finish is None


def test_progress_clears_suspicion():
    dispatcher = Dispatcher()
    stream = dispatcher.submit(Request(prompt(1), 99))
    for token in range(10):
        (attempt,) = ready(dispatcher, 0)
        assert not attempt.alone
        dispatcher.deliver({attempt.id: Update([token])})
        dispatcher.replica_lost(0)
    assert read(stream) == Update(list(range(10)))


def test_a_slow_reader_is_paused_and_resumed_from_its_tokens():
    dispatcher = Dispatcher()
    inbox = ready(dispatcher, 0)
    stream = dispatcher.submit(Request(prompt(1), 10**6, num_logprobs=1023))
    for _ in range(1000):
        dispatcher.deliver({inbox[0].id: Update([3])})
    assert inbox[1:] == [Cancel(inbox[0].id)]
    tokens = read(stream).tokens
    assert len(tokens) <= MAX_BACKLOG // 1024 + 2
    assert inbox[2].emitted == tokens


def test_cancelling_reaches_a_running_request_and_drops_a_held_one():
    dispatcher = Dispatcher()
    dispatcher.submit(Request(prompt(1), 9)).cancel()
    inbox = ready(dispatcher, 0)
    stream = dispatcher.submit(Request(prompt(2), 9))
    stream.cancel()
    stream.cancel()
    assert [type(message) for message in inbox] == [Submit, Cancel]
    assert len(dispatcher) == 0

    async def updates():
        return [update async for update in stream]

    assert asyncio.run(updates()) == []


def test_different_prompts_are_spread_by_load():
    dispatcher = Dispatcher(chooses=True)
    small, large = ready(dispatcher, 0, capacity=4), ready(dispatcher, 1, capacity=8)
    for seed in range(12):
        dispatcher.submit(Request(prompt(seed), 9))
    assert (len(small), len(large)) == (4, 8)


def test_a_conversation_returns_to_its_cache_until_that_replica_is_overloaded():
    dispatcher = Dispatcher(chooses=True)
    home, other = ready(dispatcher, 0, 64), ready(dispatcher, 1, 64)
    for turn in range(5):
        dispatcher.submit(Request(prompt(1, 64 + 20 * turn), 9))
    assert (len(home), len(other)) == (5, 0)
    dispatcher.submit(Request(prompt(1, 200), 9))
    assert (len(home), len(other)) == (5, 1)


def test_another_key_does_not_follow_the_same_prompt():
    dispatcher = Dispatcher(chooses=True)
    inboxes = ready(dispatcher, 0), ready(dispatcher, 1)
    for scope in (b"a", b"b"):
        dispatcher.submit(Request(prompt(1), 9, cache_scope=scope))
    assert list(map(len, inboxes)) == [1, 1]


def test_a_long_backlog_is_read_in_parts_and_metered_until_the_last():
    dispatcher, sizes = Dispatcher(), []
    inbox = ready(dispatcher, 0)
    stream = dispatcher.submit(Request(prompt(1), 10**6))
    stream.meter = lambda size: sizes.append(size) or len(sizes) < 2500
    for token in range(3000):
        dispatcher.deliver({inbox[0].id: Update([token])})
    assert inbox[1:] == [Cancel(inbox[0].id)]
    parts = [read(stream).tokens for _ in range(3)]
    assert [token for part in parts for token in part] == inbox[2].emitted == [*range(2501)]
    assert sum(sizes) == 0
