"""Towers and encoders on every back end, against the reference and the conformance set."""

import json
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import PoolingType

from shardline.kernels.cpu import stack as cpu_stack
from shardline.kernels.cpu.library import Library
from shardline.kernels.cpu.stack import CpuStack, DryCpuStack
from shardline.kernels.cuda import stack as cuda_stack
from shardline.kernels.cuda.dry import driver_bytes
from shardline.kernels.cuda.stack import CudaStack, DryCudaStack
from shardline.kernels.reference.stack import ReferenceStack
from shardline.kernels.stacks import Curve, Job, StackLimits
from shardline.kernels.weight import Weight
from tests.kernels.conftest import CPU_BUILDS, EMULATED, LIBRARIES
from tests.support.emulator import EmulatedDevice, require_emulator
from tests.support.stacks import open_bert, open_tower, scaled, write_bert, write_tower

ERROR = 2e-3  # of 16-bit products, through a few blocks
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
RNG = partial(np.random.default_rng, 0)


def maker(name, threads=2):
    if name == "emulated":
        require_emulator()
        return partial(CudaStack, device=EmulatedDevice())
    if name in CPU_BUILDS:
        return partial(CpuStack, threads=threads, library=Library(name, LIBRARIES))
    return {"cuda": CudaStack, "reference": ReferenceStack}[name]


@pytest.fixture(params=[*CPU_BUILDS, "emulated", GPU])
def make(request):
    return maker(request.param)


@pytest.fixture(params=["reference", *CPU_BUILDS, *["emulated"] * bool(EMULATED), GPU])
def make_quick(request):
    return maker(request.param)


def error(got, expected):
    """Of the worst row."""
    assert got.shape == expected.shape
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def picture(height, width):
    return RNG().integers(0, 256, (height, width, 3), np.uint8)


def inputs(*lengths):
    rng, count = RNG(), sum(lengths)
    return rng.integers(0, 512, count), rng.integers(0, 2, count), np.array(lengths)


@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("qwen3vl", Q.F16, (40, 56)),
        ("qwen35", Q.Q8_0, (8, 80)),
        ("qwen35", Q.F32, (8, 8)),
        ("gemma3", Q.BF16, (24, 24)),
        ("idefics3", Q.Q8_0, (32, 32)),
    ],
)
def test_a_tower_agrees_with_the_reference(make, name, kind, size, tmp_path):
    path = write_tower(tmp_path / "mmproj.gguf", name, kind)
    tower, reference = open_tower(path, make, 35), open_tower(path, ReferenceStack, 35)
    got = tower.start(picture(*size)).rows()
    assert got.shape == (tower.config.rows(*size), tower.config.row_width)
    assert error(got, reference.start(picture(*size)).rows()) < ERROR


@pytest.mark.parametrize(
    ("kind", "shape", "lengths"),
    [
        (Q.Q8_0, {}, (1, 7, 130, 65, 2, 9)),
        (Q.Q4_K, {"width": 256, "blocks": 1, "types": 1, "labels": 3}, (3, 20, 1, 2, 5)),
        (Q.F16, {"heads": 1, "blocks": 1, "types": 0}, (2, 1, 64, 8, 3)),
    ],
)
def test_an_encoder_agrees_with_the_reference(make, kind, shape, lengths, tmp_path):
    path, job = write_bert(tmp_path / "bert.gguf", kind, **shape), inputs(*lengths)
    kinds = [PoolingType(i % 5) for i in range(3, 3 + len(lengths))]
    got, expected = (
        open_bert(path, each, sum(lengths)).run(*job, kinds)() for each in (make, ReferenceStack)
    )
    for own, other, pooling in zip(got, expected, kinds, strict=True):
        if pooling == PoolingType.RANK:
            np.testing.assert_allclose(own, other, atol=2 * ERROR)
        else:
            assert error(own, other) < ERROR


def test_poolings_and_scores_follow_from_the_states(tmp_path):
    path, (tokens, types, _) = write_bert(tmp_path / "bert.gguf", labels=2), inputs(9)
    bert = open_bert(path, ReferenceStack)
    job = np.tile(tokens, 5), np.tile(types, 5), np.full(5, 9)
    states, mean, first, last, scores = bert.run(*job, list(PoolingType))()
    for got, expected in (mean, states.mean(0)), (first, states[0]), (last, states[-1]):
        np.testing.assert_allclose(got, [expected], atol=1e-5)
    (pooler, pooler_bias), (classifier, bias) = bert._pooler, bert._classifier
    expected = classifier @ np.tanh(pooler @ states[0] + pooler_bias) + bias
    np.testing.assert_allclose(scores, [expected], atol=1e-5)
    (retyped,) = bert.run(tokens, 1 - types, np.array([9]), [PoolingType.NONE])()
    assert error(retyped, states) > 0.1


@pytest.mark.parametrize("name", CPU_BUILDS)
def test_an_input_gives_the_same_bits_in_any_company_on_any_threads(name, tmp_path):
    path, rng = write_bert(tmp_path / "bert.gguf", blocks=1), RNG()
    alone, together = (open_bert(path, maker(name, threads), 1024) for threads in (1, 3))
    for _ in range(4):
        tokens, types, lengths = inputs(*rng.integers(1, 200, rng.integers(2, 6)))
        got = together.run(tokens, types, lengths, [0] * len(lengths))()
        for own, (a, b) in zip(got, pairwise([0, *np.cumsum(lengths)]), strict=True):
            assert (own == alone.run(tokens[a:b], types[a:b], np.array([b - a]), [0])()[0]).all()


def test_pauses_and_a_picture_that_was_given_up_change_nothing(make, tmp_path, monkeypatch):
    tower = open_tower(write_tower(tmp_path / "mmproj.gguf", "qwen35", blocks=2), make)
    whole = tower.start(picture(16, 24)).rows()
    monkeypatch.setattr(cpu_stack, "THREAD_WORK", 10_000)
    monkeypatch.setattr(cuda_stack, "PART_WORK", 0)
    assert tower.start(picture(24, 24)).advance()
    encoding, pauses = tower.start(picture(16, 24)), 0
    while encoding.advance():
        pauses += 1
    tower.start(picture(8, 8)).rows()
    assert pauses > 4 and (encoding.rows() == whole).all()


@pytest.mark.parametrize(
    "factors",
    [
        {"ffn_up.weight": 1e5},
        {"attn_v.weight": 1e5},
        {"attn_output_norm.weight": 1e5},
        {"attn_q.weight": 1e5, "attn_k.weight": 1e5},
    ],
    ids=lambda factors: "+".join(factors),
)
def test_activations_past_f16_stay_finite_and_right(make, factors, tmp_path, monkeypatch):
    edit = scaled({f"blk.0.{name}": factor for name, factor in factors.items()})
    path, job = write_bert(tmp_path / "bert.gguf", Q.F32, edit=edit), (*inputs(5, 6), [0, 0])
    largest, linear = [], ReferenceStack.linear

    def watched(*arguments):
        largest.append(np.abs(result := linear(*arguments)).max())
        return result

    monkeypatch.setattr(ReferenceStack, "linear", watched)
    expected = np.concatenate(open_bert(path, ReferenceStack).run(*job)())
    assert max(largest) > 2 * 65504
    assert error(np.concatenate(open_bert(path, make).run(*job)()), expected) < ERROR


def test_a_value_that_is_not_finite_shows_in_its_own_input_only(make, tmp_path):
    """With no epsilon, the norm of a row of zeros is 0 / 0."""

    def edit(tensors):
        tensors["token_embd.weight"][2][7] = tensors["position_embd.weight"][2][1] = 0

    metadata = {"bert.attention.layer_norm_epsilon": 0.0}
    path = write_bert(tmp_path / "bert.gguf", Q.F32, metadata, edit, blocks=1, types=0)
    tokens = np.array([1, 2, 3, 7, 4, 5])
    got = open_bert(path, make).run(tokens, 0 * tokens, np.array([2, 2, 2]), [1, 1, 1])()
    assert [np.isfinite(own).all() for own in got] == [True, False, True]


def test_a_weight_past_f16_is_refused_by_name_on_a_gpu(tmp_path):
    path = write_bert(tmp_path / "bert.gguf", Q.F32, edit=scaled({"blk.1.ffn_up.weight": 1e7}))
    with pytest.raises(ValueError, match=r"blk\.1\.ffn_up\.weight has values that are not finite"):
        open_bert(path, partial(CudaStack, device=EmulatedDevice()))


@pytest.mark.parametrize("curve", list(Curve)[1:])
def test_each_curve_is_its_own(make, curve):
    """The two kinds of GELU differ by less than a whole model's tolerance."""

    def bent(make):
        ops, x = make(StackLimits(1, 1, 64, 64, 64)), np.linspace(-4, 0, 64, dtype=np.float32)
        zeros, eye = (Weight("w", Q.F32, (k * np.eye(64, dtype="f4")).view("u1")) for k in (0, 1))
        table, norm = ops.load_table(eye), ops.load_norm(x, x, 1e-6)
        constant, same = ops.load_linear([zeros], x), ops.load_linear([eye], 0 * x)

        def forward():
            ops.look_up([table])
            ops.emit(ops.linear(ops.means(norm), constant, curve), same, 0)

        one = np.ones((1, 1), np.int32)
        list(ops.prepare(forward)(Job(one[0], one, one.astype("f4"), np.array([[0, 1]]))))
        return ops.read()()

    # What a half keeps of a value, and 16 bits of a row's length.
    expected = bent(ReferenceStack)
    np.testing.assert_allclose(bent(make), expected, 6e-4, 2e-5 * np.linalg.norm(expected))


@pytest.fixture(params=["tower", "encoder"])
def build(request, tmp_path):
    if request.param == "tower":
        return partial(open_tower, write_tower(tmp_path / "mmproj.gguf", "qwen3vl"), most=600)
    return partial(open_bert, write_bert(tmp_path / "bert.gguf", Q.Q8_0), most=5000)


def test_a_dry_run_counts_what_the_cpu_holds(build, monkeypatch):
    held, library = {}, Library(CPU_BUILDS[-1], LIBRARIES)

    def watched(allocate):
        def watch(*arguments):
            memory = allocate(*arguments)
            held[key := object()] = memory.nbytes
            library._free_with(memory, held.pop, key)
            return memory

        return watch

    for name in ("reserve", "keep"):
        monkeypatch.setattr(library, name, watched(getattr(library, name)))
    real = build(partial(CpuStack, threads=2, library=library)).backend
    dry = build(partial(DryCpuStack, threads=2)).backend
    assert dry.memory_bytes() == real.memory_bytes() == sum(held.values())


def test_a_dry_run_counts_what_is_asked_of_a_gpu(build, monkeypatch):
    device, sizes = EmulatedDevice(), []
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda size: sizes.append(size) or allocate(size))
    build(partial(CudaStack, device=device))
    assert build(DryCudaStack).backend.memory_bytes() == sum(map(driver_bytes, sizes))


@pytest.mark.gpu
def test_a_tower_of_the_real_width_agrees_with_the_cpu(tmp_path):
    real = {"width": 1152, "heads": 16, "ffn": 4304, "patch": 16, "side": 48, "output": 2048}
    path = write_tower(tmp_path / "mmproj.gguf", "qwen3vl", **real)
    gpu, cpu = (open_tower(path, maker(name, 8), 1024) for name in ("cuda", CPU_BUILDS[-1]))
    for pixels in picture(1024, 1024), picture(736, 416):
        assert error(gpu.start(pixels).rows(), cpu.start(pixels).rows()) < ERROR


@pytest.mark.parametrize("name", ["qwen3vlmoe", "qwen35", "gemma3"])
def test_rows_are_those_of_transformers(make_quick, name, shared):
    folder = shared / "conformance/images"
    tower = open_tower(folder / f"mmproj-{name}-f16.gguf", make_quick)
    expected = np.load(folder / f"{name}.npz")
    for png in ("square", "wide", "twin", "tall", "small"):
        got = tower.start(expected[f"{png}.png/pixels"]).rows()
        assert error(got, expected[f"{png}.png/rows"]) < ERROR


def test_embeddings_are_those_of_transformers(make_quick, shared):
    folder = shared / "conformance/encoders"
    cases = json.loads((folder / "encoders.json").read_text())["all-MiniLM-L6-v2"]
    bert = open_bert(folder / "all-MiniLM-L6-v2-q8_0.gguf", make_quick)
    tokens = np.concatenate([case["tokens"] for case in cases])
    lengths = np.array([len(case["tokens"]) for case in cases])
    got = np.concatenate(
        bert.run(tokens, 0 * tokens, lengths, [bert.config.pooling] * len(cases))()
    )
    got, expected = (
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for vectors in (got, np.array([case["embedding"] for case in cases]))
    )
    assert (got * expected).sum(1).min() > 0.9995
