"""Steps of few rows on sm_90, where products that follow each other are one kernel."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from shardline.kernels.backend import Norm
from shardline.kernels.batch import Limits
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.chain import MOST_PHASES
from shardline.kernels.cuda.dry import counting_device
from shardline.kernels.cuda.step import Bucket
from shardline.kernels.cuda.target import Target
from shardline.kernels.reference.backend import ReferenceBackend
from shardline.model.checkpoint import Checkpoint
from shardline.model.families import read_config
from shardline.model.shard import Shard
from tests.kernels.harness import (
    FLOAT_ERROR,
    Runner,
    assert_close,
    normal,
    prompts,
    random_matrix,
    random_norm,
)
from tests.support.emulator import HOPPER, EmulatedDevice, require_emulator
from tests.support.models import TINY, write_model

H100 = Target(90, 132, 227 << 10, True)
HIDDEN = 256


@pytest.fixture(params=["emulated-hopper", pytest.param("gpu", marks=pytest.mark.gpu)])
def make(request):
    if request.param == "gpu":
        return CudaBackend
    require_emulator()
    return partial(CudaBackend, device=EmulatedDevice(HOPPER))


def blocks(count, growth=1.0, width=64):
    """Each multiplies the stream by about `growth`."""

    def model(ops):
        gate, up = (random_matrix(ops, width, HIDDEN, seed=i, kind=Q.Q8_0) for i in range(2))
        down = random_matrix(ops, HIDDEN, width, kind=Q.Q8_0)
        norms = [random_norm(ops, HIDDEN, seed) for seed in range(count)]
        norms = [Norm(norm.gain, 1e-12) for norm in norms]

        def forward(frame):
            for i, norm in enumerate(norms):
                inner = ops.gated_linear(ops.norm(frame.hidden, norm), gate, up)
                ops.add_linear(frame, inner, down, scale=1e-3 * growth ** (i + 1))
                ops.release()

        return forward

    return model


def agree(make, model, sizes):
    tested, reference = Runner(make, model, HIDDEN), Runner(ReferenceBackend, model, HIDDEN)
    for batch in prompts(sizes):
        x = 1e-3 * normal(len(batch.tokens), HIDDEN)
        got = tested.added(batch, x)
        assert_close(got, reference.added(batch, x), FLOAT_ERROR)
        np.testing.assert_array_equal(tested.added(batch, x), got)


def test_more_phases_than_a_launch_holds_give_the_same_bits_each_time(make):
    agree(make, blocks(2 * MOST_PHASES), [8, 1, 3])


def test_a_tiny_stream_may_grow_ten_thousandfold_between_norms(make):
    agree(make, blocks(3, growth=1e4), [2])


def test_weights_may_fill_the_ring_several_times(make):
    """They do so with few multiprocessors, as the emulator and `--racecheck` have."""
    agree(make, blocks(1, width=8192), [3])


def recorded(path, target, rows):
    checkpoint, device = Checkpoint.open(path), counting_device(target)
    config, limits = read_config(checkpoint), Limits(8, 8, 8, 8, 64)
    backend = CudaBackend(limits, config.hidden, device)
    backend.prepare = lambda forward, progress: forward
    shard = Shard(checkpoint, config, range(len(config.layers)), True, True, backend)
    bucket = Bucket.of(rows, False, limits)
    return backend._record(shard.run, bucket)[bucket]


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "deepseek2", "gpt-oss"])
def test_all_between_two_attentions_is_one_launch(architecture, tmp_path):
    path = write_model(tmp_path / "model.gguf", architecture, layers=3)
    kernels = [call.kernel for call in recorded(path, H100, 1)]
    assert kernels[kernels.index("store") :] == ["store", "attend", "merge", "chain"] * 3


@pytest.mark.parametrize(
    ("hidden", "rows", "chained"), [(2304, 2, True), (2304, 4, False), (3584, 8, True)]
)
def test_a_width_that_idles_warps_is_chained_for_two_rows_only(hidden, rows, chained, tmp_path):
    path = write_model(tmp_path / "model.gguf", layers=1, hidden=hidden)
    assert ("chain" in {call.kernel for call in recorded(path, H100, rows)}) == chained


def test_under_mps_no_kernel_needs_the_whole_card(tmp_path):
    calls = recorded(write_model(tmp_path / "model.gguf"), replace(H100, alone=False), 1)
    assert "product" in (kernels := {call.kernel for call in calls}) and "chain" not in kernels


@pytest.mark.parametrize("architecture", TINY)
def test_mail_is_read_where_the_launch_before_has_emptied_it(architecture, tmp_path):
    calls = recorded(write_model(tmp_path / "model.gguf", architecture), H100, 8)
    chains = [call.arguments[0] for call in calls if call.kernel == "chain"]
    awaited = 0
    for before, own in pairwise([(0,) * 5, *chains]):
        (start, size), (count, *_), phases = before[3:5], own, own[6:]
        for x, _, is_mail, *_ in phases[:count]:
            assert bool(is_mail) == (start <= x < start + size)
            assert not own[3] <= x < own[3] + own[4]
            awaited += is_mail
    assert awaited
