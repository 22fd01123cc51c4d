"""An engine's grammar processes: they are reused, replaced when lost, and ended in time."""

import json
from contextlib import closing, suppress
from queue import SimpleQueue

import msgspec
import psutil
import pytest

from shardline.engine import masks
from shardline.engine.grammar import NO_FORCING, Vocabulary
from shardline.engine.masks import Grammars, matcher_pool
from shardline.engine.matcher import Advance
from shardline.engine.request import Constraint
from tests.support.server import is_alive, wait_for

VOCABULARY = Vocabulary(
    [*(bytes([byte]) for byte in range(256)), b"<end>"], frozenset([256]), [256]
)
ABC = Constraint(f'{NO_FORCING}\nstart: "abc"')
WIDE = {"properties": {f"k{i}": {"type": "string"} for i in range(8000)}}
SLOW = Constraint(f"{NO_FORCING}\nstart: %json {json.dumps(WIDE)}")


class Rig:
    def __init__(self, pool):
        self.masks = SimpleQueue()
        self.grammars = Grammars(pool, self.masks.put)
        self._pool = pool

    def begin(self, id, constraint):
        self.grammars.add(id, constraint, [])
        self.grammars.begin(id)

    def allowed(self):
        bits = int.from_bytes(self.masks.get(timeout=60).bits, "little")
        return bytes(byte for byte in range(256) if bits >> byte & 1)

    @property
    def nursery(self):
        return psutil.Process(self._pool._nursery[0].pid)


@pytest.fixture(scope="module")
def pool():
    with closing(matcher_pool(VOCABULARY)) as pool:
        yield pool


@pytest.fixture
def rig(pool):
    rig = Rig(pool)
    with closing(rig.grammars):
        yield rig


@pytest.mark.parametrize("with_nursery", [False, True])
def test_a_reply_goes_on_when_its_process_is_killed(rig, with_nursery):
    rig.begin(1, ABC)
    assert rig.allowed() == b"a"
    rig.grammars.advance(1, ord("a"))
    assert rig.allowed() == b"b"
    for process in [rig.nursery] * with_nursery + rig.nursery.children():
        with suppress(psutil.NoSuchProcess):
            process.kill()
        wait_for(lambda process=process: not is_alive(process), "its end")
    rig.grammars.advance(1, ord("b"))
    assert rig.allowed() == b"c"


def test_a_slow_grammar_holds_up_no_other_and_ends_when_it_is_dropped(rig):
    rig.begin(1, SLOW)
    rig.begin(2, ABC)
    assert rig.allowed() == b"a"

    def find_busy():
        return [each for each in rig.nursery.children() if each.cpu_times().user > 0.1]

    [busy] = wait_for(find_busy, "the slow grammar's process")
    rig.grammars.drop(1)
    wait_for(lambda: not is_alive(busy), "its end")
    assert rig.masks.empty()


def test_a_call_ends_at_its_limit_of_time(rig, monkeypatch):
    monkeypatch.setattr(masks, "COMPILE_SECONDS", 0.05)
    rig.begin(1, SLOW)
    mask = rig.masks.get(timeout=60)
    assert mask.blames_grammar and "limit of 0.1 s of CPU time" in mask.error


def test_ordinary_jobs_share_one_process_and_closing_leaves_none(rig, pool):
    used = set()
    for _ in range(20):
        with pool.child() as child:
            used.add(child)
            child.call(msgspec.msgpack.encode(Advance([], ABC.grammar)), 10, False, lambda: None)
    assert len(used) < 5  # One that the machine has slowed is replaced.
    processes = [rig.nursery, *rig.nursery.children()]
    pool.close()
    wait_for(lambda: not any(map(is_alive, processes)), "their end")
