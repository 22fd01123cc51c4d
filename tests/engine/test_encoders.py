"""An encoder through a real engine and a real stage."""

from contextlib import contextmanager

import numpy as np
import pytest

from shardline.engine.placement.encoder import EncoderPlanner
from shardline.engine.placement.settings import PlacementSettings
from shardline.engine.request import NOT_FINITE, Request
from shardline.engine.scheduling.inputs import InputScheduler
from shardline.engine.statistics import Counters
from shardline.gateway.text.model import TextModel
from shardline.kernels.reference.stack import ReferenceStack
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.bert import Bert
from shardline.model.encoder.config import read_bert_config
from shardline.model.purpose import POOLINGS, Purpose, read_purpose
from shardline.worker.wire import StepResult
from tests.engine.rig import serving, vector
from tests.engine.test_engine import text
from tests.support.machines import machine
from tests.support.models import write_model
from tests.support.stacks import write_bert

POISON = 400


def poison(tensors):
    tensors["token_embd.weight"][2].view(np.float16)[POISON] = np.inf


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return Checkpoint.open(write_bert(tmp_path_factory.mktemp("bert") / "m.gguf", edit=poison))


def plan_of(file, **settings):
    return EncoderPlanner(PlacementSettings(**settings), file).place([machine()]).replicas[0]


@contextmanager
def encoding(file, **settings):
    with serving(file.path, plan_of(file, **settings), TextModel.load(file).tokenizer) as rig:
        yield rig


def test_inputs_share_steps_and_each_gets_what_it_would_alone(file):
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(1, 20, 60).tolist(), 320]
    requests = [
        Request(text(n, i), 0, pooling=POOLINGS[i % 5], types=bytes(n // 2) + b"\1" * (n - n // 2))
        for i, n in enumerate(lengths)
    ]
    with encoding(file, step_tokens=128) as rig:
        *replies, broken = rig.run(*requests, Request([1, POISON], 0, pooling="mean"))
        counters = rig.statistics.counters
        (chat,) = rig.run(Request([1], 5))
    assert counters.prompt_tokens == sum(lengths) + 2 and counters.steps < 30
    assert (broken.finish, broken.error, broken.embedding) == ("error", NOT_FINITE, None)
    assert "generates no text" in chat.error
    reference = Bert(file, read_bert_config(file), ReferenceStack, 320)
    for request, news in zip(requests, replies, strict=True):
        tokens, types = np.int32(request.prompt), np.int32(list(request.types))
        kinds = [POOLINGS.index(request.pooling)]
        (expected,) = reference.run(tokens, types, np.int32([len(tokens)]), kinds)()
        np.testing.assert_allclose(vector(news), expected.ravel(), atol=0.02)


def test_steps_take_whole_inputs_in_order_and_a_suspect_alone(file):
    scheduler = InputScheduler(plan_of(file, step_tokens=100, max_running=3), Counters())
    for id, length in enumerate([60, 30, 20, 300, 1, 1, 1, 1, 2, 3, 4]):
        scheduler.add(id, Request([1] * length, 0, pooling="cls"), [], 0.0, alone=id == 8)
    scheduler.cancel(9)
    steps = []
    while step := scheduler.schedule(0.0):
        steps.append(step.inputs.lengths)
        scheduler.cancel(0)
        scheduler.complete(StepResult(sums=[bytes(4)] * len(steps[-1])), 0.0)
    assert steps == [[60, 30], [20], [300], [1, 1, 1], [1], [2], [4]]
    assert sorted(scheduler.take_updates()) == [1, 2, 3, 4, 5, 6, 7, 8, 10]


def test_a_file_tells_what_it_is_for(file, tmp_path):
    assert read_purpose(file) == Purpose(True, 512, "mean", True)
    headless = write_bert(tmp_path / "a", labels=0, metadata={"bert.pooling_type": None})
    assert read_purpose(Checkpoint.open(headless)) == Purpose(True, 512, None, False)
    decoder = write_model(tmp_path / "b", "qwen3", layers=1, metadata={"qwen3.pooling_type": 3})
    assert read_purpose(Checkpoint.open(decoder)) == Purpose(False, 512, "last", False)
