from dataclasses import replace

import numpy as np
import pytest

from shardline.kernels.backend import Rope
from shardline.kernels.cuda.spans import find_shared_starts
from shardline.kernels.reference.backend import ReferenceBackend
from tests.kernels.harness import FLOAT_ERROR, Runner, compare, normal, random_matrix, random_norm
from tests.support.batches import LIMITS, Sequences

# Both sides round the cache alike, but a value near a boundary may round either way.
ERRORS = {"f16": FLOAT_ERROR, "q8_0": 0.012}
# In 4 bits one such value moves a row by a tenth, so there the usual row counts as well.
NARROW = ("q4_0", "q8_0/q4_0", "q4_0/f16")
every_cache = pytest.mark.parametrize("kv_type", ERRORS)
SOURCE = 64  # the width that queries, keys and values are made from, which keeps products quick


def random_rope(ops, pairs, adjacent, magnitude=1.0):
    frequencies = np.float32(1e4 ** -np.linspace(0, 1, max(pairs, 1), endpoint=False))
    return Rope(ops.vector(frequencies), pairs, adjacent, magnitude)


def attention(
    heads,
    kv_heads,
    size,
    pairs,
    adjacent=False,
    norms=False,
    gated=False,
    magnitude=1.0,
    window=0,
    sinks=False,
    sections=(0, 0),
):
    def model(ops):
        widths = [heads, kv_heads, kv_heads] + [heads] * gated
        inputs = [random_matrix(ops, n * size, SOURCE, seed=i) for i, n in enumerate(widths)]
        norm, out = random_norm(ops, SOURCE), random_matrix(ops, SOURCE, heads * size)
        head_norms = (random_norm(ops, size, 1), random_norm(ops, size, 2)) if norms else None
        rope = replace(random_rope(ops, pairs, adjacent, magnitude), sections=sections)
        pages = ops.pages(kv_heads, size, size, False, False, window)
        sink = ops.vector(2 + 2 * normal(heads)) if sinks else None

        def forward(frame):
            q, k, v, *gate = ops.linear(ops.norm(frame.hidden, norm), inputs)
            q = ops.rope_store(frame, q, k, v, head_norms, rope, pages)
            # Twice the usual scale makes a few keys matter, so that a misplaced one shows.
            mixed = ops.attend(frame, q, pages, 2 * size**-0.5, *gate, sinks=sink)
            if window:
                ops.slide(frame, pages)
            ops.add_linear(frame, mixed, out)
            ops.release()

        return forward

    return model


SHAPES = {
    "64_adjacent": attention(6, 2, 64, 32, adjacent=True),
    "64_ungrouped": attention(2, 2, 64, 32, magnitude=1.1),
    "128_normed": attention(8, 1, 128, 64, norms=True),
    "128_group_of_7": attention(7, 1, 128, 64),
    "256_gated": attention(4, 2, 256, 32, norms=True, gated=True),
}


@every_cache
@pytest.mark.parametrize("shape", SHAPES)
def test_mixed_batches(subject, shape, kv_type):
    limits = replace(LIMITS, kv_type=kv_type)
    compare(subject, SHAPES[shape], SOURCE, Sequences().mixed(300), ERRORS[kv_type], limits)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_long_context(subject, size):
    compare(subject, attention(2, 1, size, 32), SOURCE, Sequences().mixed(1700))


@pytest.mark.parametrize("shape", ["128_normed", "128_group_of_7", "256_gated", "latent"])
def test_sequences_that_share_their_start(subject, shape):
    sequences = Sequences()
    batches = [sequences.batch({0: 500}), sequences.batch({0: 70})]
    for slot in range(1, 22):
        sequences.fork(0, slot, 560 if slot % 2 else 530)
    decodes = dict.fromkeys(range(22), 1)
    for counts in ({1: 20, 2: 3}, decodes, decodes | {3: 9, 30: 40}, decodes | {31: 260}):
        batches.append(sequences.batch(counts))
    assert all(map(find_shared_starts, batches[3:]))
    compare(subject, SHAPES.get(shape) or latent_attention(5), SOURCE, batches)


def latent_attention(heads):
    def model(ops):
        widths = [heads * 512, heads * 64, 512, 64]
        inputs = [random_matrix(ops, n, SOURCE, seed=i) for i, n in enumerate(widths)]
        norm, latent_norm = random_norm(ops, SOURCE), random_norm(ops, 512)
        values, out = random_matrix(ops, heads, 32, 512), random_matrix(ops, SOURCE, heads * 32)
        rope, pages = random_rope(ops, 32, True), ops.pages(1, 576, 512, True)

        def forward(frame):
            parts = ops.linear(ops.norm(frame.hidden, norm), inputs)
            q = ops.latent_store(frame, *parts, latent_norm, rope, pages)
            ops.add_linear(frame, ops.head_linear(ops.attend(frame, q, pages, 1 / 16), values), out)
            ops.release()

        return forward

    return model


@every_cache
@pytest.mark.parametrize(("heads", "longest"), [(20, 100), (2, 1100)])
def test_latent_cache(subject, heads, longest, kv_type):
    limits, model = replace(LIMITS, kv_type=kv_type), latent_attention(heads)
    compare(subject, model, SOURCE, Sequences().mixed(longest), ERRORS[kv_type], limits)


@pytest.mark.parametrize(
    ("kv_type", "shape"),
    [*zip(NARROW, ["128_normed", "256_gated", "64_adjacent"], strict=True), ("q4_0", "latent")],
)
def test_four_bits_are_rounded_as_the_reference_rounds_them(subject, kv_type, shape):
    def added(make, kv_type):
        model, limits = SHAPES.get(shape) or latent_attention(2), replace(LIMITS, kv_type=kv_type)
        runner, batches = Runner(make, model, SOURCE, limits), Sequences().mixed(100)
        return np.vstack([runner.added(b, normal(len(b.tokens), SOURCE)) for b in batches])

    expected = added(ReferenceBackend, kv_type)
    errors, cost = (
        np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        for got in (added(subject.make, kv_type), added(ReferenceBackend, "f16"))
    )
    assert np.median(errors) < np.median(cost) / 5 and errors.max() < np.median(cost) * 1.5
    assert np.median(cost) < 0.3


@pytest.mark.parametrize("kv_type", [*ERRORS, "q4_0"])
def test_a_reused_page_hides_its_stale_nans(subject, kv_type):
    limits = replace(LIMITS, kv_type=kv_type)
    fresh, reused = (Runner(subject.make, SHAPES["64_adjacent"], SOURCE, limits) for _ in range(2))
    reused.step(Sequences().batch({0: 64}), np.full((64, SOURCE), np.nan, np.float32))
    sequences = Sequences()
    for count in (1, 20, 1):
        batch, x = sequences.batch({0: count}), normal(count, SOURCE)
        got = reused.added(batch, x)
        assert np.isfinite(got).all()
        np.testing.assert_array_equal(got, fresh.added(batch, x))
