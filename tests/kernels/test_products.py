import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Q

from shardline.kernels.backend import Norm
from shardline.kernels.formats import NATIVE_TYPES
from shardline.kernels.reference.backend import ReferenceBackend
from tests.kernels.harness import (
    FLOAT_ERROR,
    Runner,
    assert_close,
    compare,
    halves,
    identity,
    normal,
    prompts,
    random_matrix,
    random_norm,
)
from tests.support.batches import Sequences, outputs
from tests.support.models import random_weight

every_type = pytest.mark.parametrize("kind", sorted(NATIVE_TYPES), ids=lambda kind: kind.name)


def odd_width(kind):
    """An odd number of blocks, and more than a few."""
    return 1280 if GGML_QUANT_SIZES[kind][0] == 256 else 32 * 19


@every_type
def test_look_up_decodes_as_gguf_does(subject, kind):
    weight = random_weight(kind, (45, odd_width(kind)))
    tokens = np.int32([44, 0, 31, 32, 17, 44, 1, 15, 16])

    def model(ops):
        table = ops.matrix(weight)
        return lambda frame: ops.look_up(frame, table)

    batch = Sequences().batch({0: len(tokens)}, tokens=tokens)
    x = np.zeros((len(tokens), weight.width), np.float32)
    got = Runner(subject.make, model, weight.width).added(batch, x)
    np.testing.assert_allclose(got, weight.floats()[tokens], rtol=1e-3, atol=1e-4)


@every_type
def test_linear_matches_at_every_batch_size(subject, kind):
    hidden, rows = odd_width(kind), 96

    def model(ops):
        norm, matrix = random_norm(ops, hidden), random_matrix(ops, rows, hidden, kind=kind)
        out = identity(ops, hidden, rows)
        return lambda frame: ops.add_linear(
            frame, *ops.linear(ops.norm(frame.hidden, norm), [matrix]), out
        )

    quantized = GGML_QUANT_SIZES[kind][0] > 1
    compare(
        subject, model, hidden, prompts(), subject.quantized_error if quantized else FLOAT_ERROR
    )


@pytest.mark.parametrize("kind", [Q.F16, Q.Q4_K, Q.Q6_K, Q.Q8_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("rows", [1, 7, 33, 250, 1001])
def test_row_counts_need_not_fill_tiles(subject, kind, rows):
    weight = random_weight(kind, (rows, 256))

    def model(ops):
        norm, matrix = random_norm(ops, 256), ops.matrix(weight)
        return lambda frame: ops.sample(frame, *ops.linear(ops.norm_outputs(frame, norm), [matrix]))

    def logits(make, batch, x):
        runner = Runner(make, model, 256)
        reports = runner.backend.outputs(runner.step(batch, x))().logprobs.values()
        return np.array([r.top_logprobs[np.argsort(r.top_tokens)] for r in reports])

    for count in (1, 9, 40):
        asked = outputs(range(3, 3 + count), num_logprobs=rows)
        batch, x = Sequences().batch({0: 50}, outputs=asked), normal(50, 256)
        expected = logits(ReferenceBackend, batch, x)
        np.testing.assert_allclose(logits(subject.make, batch, x), expected, atol=0.04)


def test_linear_takes_four_types_and_biases(subject):
    shapes = [(Q.Q4_K, 96), (Q.F32, 32), (Q.Q6_K, 224), (Q.Q5_0, 64)]

    def model(ops):
        norm = random_norm(ops, 512)
        matrices = [random_matrix(ops, rows, 512, kind=kind) for kind, rows in shapes]
        biases = [ops.vector(normal(rows, seed=rows)) for _, rows in shapes]
        columns = np.cumsum([0] + [rows for _, rows in shapes])
        outs = [identity(ops, 512, rows, columns[i]) for i, (_, rows) in enumerate(shapes)]

        def forward(frame):
            results = ops.linear(ops.norm(frame.hidden, norm), matrices, biases)
            for result, out in zip(results, outs, strict=True):
                ops.add_linear(frame, result, out)

        return forward

    compare(subject, model, 512, prompts(), subject.quantized_error)


@pytest.mark.parametrize(
    "kinds",
    [(Q.F16, Q.F16, Q.F16), (Q.Q4_K, Q.Q4_K, Q.Q6_K), (Q.IQ3_S, Q.Q5_K, Q.Q8_0)],
    ids=lambda kinds: kinds[0].name,
)
@pytest.mark.parametrize("gain", [1, 400], ids=["plain", "past_65504"])
def test_feed_forward(subject, kinds, gain):
    def model(ops):
        norm = Norm(ops.vector(np.full(256, gain, np.float32)), 1e-5)
        gate, up = (random_matrix(ops, 768, 256, seed=i, kind=kinds[i]) for i in range(2))
        down = random_matrix(ops, 256, 768, kind=kinds[2])

        def forward(frame):
            ops.add_linear(frame, ops.gated_linear(ops.norm(frame.hidden, norm), gate, up), down)
            ops.release()

        return forward

    if gain > 1:
        (batch,) = prompts([1])
        assert abs(Runner(ReferenceBackend, model, 256).added(batch, normal(1, 256))).max() > 65504
    error = FLOAT_ERROR if kinds[0] == Q.F16 else 2 * subject.quantized_error
    compare(subject, model, 256, prompts(), error)


def test_add_linear_gates_each_row(subject):
    def model(ops):
        norm, matrix = random_norm(ops, 256), random_matrix(ops, 256, 256)
        scorer = ops.matrix(halves(normal(1, 256) / 8))

        def forward(frame):
            x = ops.norm(frame.hidden, norm)
            ops.add_linear(frame, x, matrix, *ops.linear(x, [scorer]))

        return forward

    compare(subject, model, 256, prompts())


@pytest.mark.parametrize(("kind", "width"), [(Q.F16, 96), (Q.Q5_0, 192), (Q.Q4_K, 256)])
def test_head_linear(subject, kind, width):
    def model(ops):
        norm, heads = random_norm(ops, 256), random_matrix(ops, 3 * width, 256)
        stack, out = random_matrix(ops, 3, 64, width, kind=kind), identity(ops, 256, 3 * 64)

        def forward(frame):
            (x,) = ops.linear(ops.norm(frame.hidden, norm), [heads])
            ops.add_linear(frame, ops.head_linear(x, stack), out)

        return forward

    compare(subject, model, 256, prompts(), subject.quantized_error)


def test_a_stack_may_be_cut_from_a_fused_one(subject):
    fused = random_weight(Q.Q8_0, (4, 96, 64))

    def model(ops):
        norm, heads = random_norm(ops, 256), identity(ops, 256, 256)
        stack, out = ops.matrix(fused.take(32, 96)), identity(ops, 256, 256)

        def forward(frame):
            (x,) = ops.linear(ops.norm(frame.hidden, norm), [heads])
            ops.add_linear(frame, ops.head_linear(x, stack), out)

        return forward

    compare(subject, model, 256, prompts([1, 40]), subject.quantized_error)


def test_read_norms_a_copy_that_outlives_the_step(subject):
    gain, norms = normal(320), []

    def model(ops):
        norms.append(Norm(ops.vector(gain), 0.5))
        return lambda frame: ops.release()

    runner, (batch,), x = Runner(subject.make, model, 320), prompts([9]), normal(9, 320)
    frame = runner.step(batch, x)
    normed, plain = runner.backend.read(frame, norms[0]), runner.backend.read(frame)
    runner.step(batch, 2 * x)
    expected = x / np.sqrt(np.mean(x * x, 1, keepdims=True) + 0.5) * gain
    assert_close(normed(), expected, FLOAT_ERROR)
    np.testing.assert_array_equal(plain(), x)


def test_a_nan_spoils_its_own_row_only(subject):
    def model(ops):
        norm, matrix = random_norm(ops, 256), random_matrix(ops, 256, 256, kind=Q.Q4_K)
        return lambda frame: ops.add_linear(frame, ops.norm(frame.hidden, norm), matrix)

    (batch,), x = prompts([9]), normal(9, 256)
    x[4, 100], x[6] = np.nan, 0
    got = Runner(subject.make, model, 256).added(batch, x)
    assert np.isnan(got[4]).all()
    assert np.isfinite(np.delete(got, 4, 0)).all()
    assert not got[6].any()


@pytest.mark.parametrize(
    ("asked", "embeddings"),
    [([299], False), ([7, 7, 130, 2], False), (range(0, 300, 8), False), ([], True)],
    ids=["last", "repeated", "many", "embeddings"],
)
def test_spared_rows_leave_the_others_as_they_were(subject, asked, embeddings):
    def model(ops):
        gate, up = (random_matrix(ops, 1024, 256, seed=i) for i in range(2))
        norm, down = random_norm(ops, 256), random_matrix(ops, 256, 1024)

        def forward(frame):
            for spares in False, True:
                if spares:
                    ops.spare_other_rows(frame)
                inner = ops.gated_linear(ops.norm(frame.hidden, norm), gate, up)
                ops.add_linear(frame, inner, down)
                ops.release()

        return forward

    batch = Sequences().batch({0: 300}, outputs=outputs(asked), embeddings=embeddings)
    x, rows = normal(300, 256), slice(None) if embeddings else list(asked)
    makers = subject.make, ReferenceBackend
    got, expected = (Runner(make, model, 256).added(batch, x)[rows] for make in makers)
    assert_close(got, expected, FLOAT_ERROR)
