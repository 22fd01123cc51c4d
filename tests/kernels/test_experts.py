import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from shardline.kernels.backend import Norm, Router
from shardline.kernels.reference.backend import ReferenceBackend
from tests.kernels.harness import (
    FLOAT_ERROR,
    Runner,
    assert_close,
    identity,
    normal,
    prompts,
    random_matrix,
)

HIDDEN = 256


def experts(count, used, kinds, inner, sigmoid=False, normalize=True, bias=None, gain=1):
    def model(ops):
        plain, loud = (Norm(ops.vector(np.full(HIDDEN, g, np.float32)), 1e-5) for g in (1, gain))
        scorer = identity(ops, count, HIDDEN)
        gate, up = (random_matrix(ops, count, inner, HIDDEN, seed=i, kind=kinds[i]) for i in (0, 1))
        down = random_matrix(ops, count, HIDDEN, inner, kind=kinds[2])
        router = Router(used, sigmoid, None if bias is None else ops.vector(bias), normalize, 1.8)

        def forward(frame):
            picks = ops.route(frame, *ops.linear(ops.norm(frame.hidden, plain), [scorer]), router)
            ops.add_experts(frame, ops.norm(frame.hidden, loud), picks, gate, up, down)
            ops.release()

        return forward

    return model


def check(subject, model, count, error, batches=None):
    """The router reads a row's first values, which are spaced so that no rounding flips it."""
    tested, reference = (Runner(make, model, HIDDEN) for make in (subject.make, ReferenceBackend))
    rng = np.random.default_rng(0)
    for batch in batches or prompts():
        x = normal(len(batch.tokens), HIDDEN)
        x[:, :count] = rng.permuted(np.tile(np.linspace(-2, 2, count), (len(x), 1)), axis=1)
        expected = reference.added(batch, x)
        assert_close(tested.added(batch, x), expected, error)
    return expected


@pytest.mark.parametrize(
    ("kinds", "inner"),
    [((Q.Q4_K, Q.Q4_K, Q.Q6_K), 256), ((Q.IQ3_XXS, Q.F16, Q.Q5_0), 96), ((Q.MXFP4,) * 3, 32)],
    ids=["Q4_K", "mixed", "MXFP4"],
)
def test_quantized_experts(subject, kinds, inner):
    check(subject, experts(8, 3, kinds, inner), 8, 2 * subject.quantized_error)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("count", "used"), [(5, 1), (128, 8)])
def test_softmax_router(subject, count, used, normalize):
    model = experts(count, used, [Q.F16] * 3, 32, normalize=normalize)
    check(subject, model, count, FLOAT_ERROR, prompts([1, 9, 70]))


def test_a_bias_chooses_but_does_not_weigh(subject):
    bias = np.float32([0, 2, 0, 0, -2, 0, 0, 0, 0, 0, 0, 0])  # every token takes expert 1
    check(subject, experts(12, 4, [Q.F16] * 3, 32, sigmoid=True, bias=bias), 12, FLOAT_ERROR)


def test_popular_experts_may_need_more_tiles_than_the_grid_has(subject):
    bias = np.float32([2] * 3 + [0] * 29)  # four tiles each, beside one for most others
    model = experts(32, 5, [Q.F16] * 3, 32, sigmoid=True, bias=bias)
    check(subject, model, 32, FLOAT_ERROR, prompts([32]))


def test_outputs_past_65504_stay_finite(subject):
    model = experts(4, 2, (Q.Q4_K, Q.Q4_K, Q.Q8_0), 64, gain=400)
    assert abs(check(subject, model, 4, 2 * subject.quantized_error)).max() > 65504


def test_a_nan_row_still_routes_to_real_experts(subject):
    (batch,), x = prompts([9]), normal(9, HIDDEN)
    x[2] = np.nan
    got = Runner(subject.make, experts(8, 3, [Q.Q8_0] * 3, 32), HIDDEN).added(batch, x)
    assert np.isfinite(np.delete(got, 2, 0)).all()
