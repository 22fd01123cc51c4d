from dataclasses import replace

import numpy as np
import pytest

from shardline.kernels.backend import Norm
from shardline.kernels.batch import EDIT, LAST_SAMPLE, NO_TOKEN
from shardline.kernels.reference.backend import ReferenceBackend
from tests.kernels.harness import Runner, halves, normal
from tests.support.batches import LIMITS, Sequences, outputs

HIDDEN = ROWS = 64


class Sampler:
    """Gives row i exactly the logits `table[i]`: a one-hot row picks a column of the head."""

    def __init__(self, make, table):
        def model(ops):
            norm = Norm(ops.vector(np.full(HIDDEN, 1 / 8, np.float32)), 0.0)
            head = ops.matrix(halves(np.resize(table, (ROWS, np.shape(table)[-1])).T))

            def forward(frame):
                if len(frame.batch.outputs):
                    ops.sample(frame, *ops.linear(ops.norm_outputs(frame, norm), [head]))
                ops.release()

            return forward

        self.runner = Runner(make, model, HIDDEN, replace(LIMITS, outputs=ROWS))

    def __call__(self, records, spoiled=(), **more):
        x = 8 * np.eye(ROWS, dtype=np.float32)
        x[list(spoiled)] = np.nan
        frame = self.runner.step(Sequences().batch({0: ROWS}, outputs=records, **more), x)
        return self.runner.backend.outputs(frame)()


def random_request(rng, vocabulary):
    """Every output has its own settings, edits and mask."""
    count = 24

    def pick(*choices):
        return rng.choice(choices, count)

    edits = np.zeros((count, 6), EDIT)
    edits["token"] = [rng.choice(min(vocabulary, 40), 6, replace=False) for _ in range(count)]
    edits["count"] = rng.integers(0, 4, edits.shape)
    edits["bias"] = rng.choice([0, 0, 6, 11, -3, -np.inf], edits.shape)
    records = outputs(
        rng.permutation(ROWS)[:count],
        seed=rng.integers(0, 2**32, count),
        position=rng.integers(0, 2000, count),
        temperature=pick(0, 0.3, 0.8, 1, 5),
        top_k=pick(0, 0, 1, 5, 40, 1000, vocabulary + 1),
        top_p=pick(1, 1, 0.95, 0.5, 0),
        min_p=pick(0, 0, 0.05, 0.7, 1),
        repeat_penalty=pick(1, 1.5, 0.7),
        presence_penalty=pick(0, 1, -2),
        frequency_penalty=pick(0, 0.5),
        edits=6 * np.arange(count),
        num_edits=pick(0, 3, 6),
        mask=pick(-1, -1, 0, 1),
    )
    masks = rng.integers(-(2**31), 2**31, (2, -(-vocabulary // 32)), np.int32)
    tokens = rng.integers(0, min(vocabulary, 40), ROWS, np.int32)
    return records, {"edits": edits.ravel(), "masks": masks, "tokens": tokens}


@pytest.mark.parametrize(("vocabulary", "rounds"), [(50, 12), (1001, 12), (50257, 2)])
@pytest.mark.parametrize("ties", [False, True])
def test_random_settings_choose_the_reference_tokens(subject, vocabulary, rounds, ties):
    table = 3 * normal(ROWS, vocabulary)
    table = np.round(table) if ties else table
    tested, reference = Sampler(subject.make, table), Sampler(ReferenceBackend, table)
    rng = np.random.default_rng(vocabulary)
    for _ in range(rounds):
        records, more = random_request(rng, vocabulary)
        expected = reference(records, **more).tokens
        np.testing.assert_array_equal(tested(records, **more).tokens, expected)


def test_greedy_takes_the_lowest_of_equal_tokens(subject):
    table = np.zeros((2, 5000))
    table[1, [4999, 777, 3000]] = 1
    assert Sampler(subject.make, table)(outputs([0, 1])).tokens.tolist() == [0, 777]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [({}, 6), ({"top_k": 3}, 3), ({"top_p": 0.8}, 3), ({"min_p": 0.2}, 4)],
    ids=["all", "top_k", "top_p", "min_p"],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_frequencies_follow_the_distribution(subject, settings, kept, varied):
    shares, ids = np.array([0.4, 0.25, 0.18, 0.1, 0.05, 0.02]), [299, 0, 31, 32, 128, 7]
    logits = np.full(300, -60.0)
    logits[ids] = np.log(shares)
    sample = Sampler(subject.make, logits)
    draws = [
        sample(outputs(range(ROWS), temperature=1.5, **{varied: values}, **settings)).tokens
        for values in np.arange(60 * ROWS).reshape(-1, ROWS)
    ]
    counts = np.bincount(np.concatenate(draws), minlength=300)[ids[:kept]]
    assert counts.sum() == 60 * ROWS
    tempered = shares[:kept] ** (1 / 1.5)
    expected = counts.sum() * tempered / tempered.sum()
    assert np.sum((counts - expected) ** 2 / expected) < 25  # chi-squared: p is about 0.0001


@pytest.mark.parametrize("vocabulary", [70, 20000])
def test_logprobs_are_the_models_own(subject, vocabulary):
    table = 4 * normal(ROWS, vocabulary)
    records = outputs(
        range(6),
        num_logprobs=[-1, 0, 1, 20, vocabulary, 5],
        forced=[-1, -1, -1, -1, -1, 69],
        temperature=0.5,
        top_k=3,
        num_edits=1,
        mask=0,
    )
    more = {
        "edits": np.array([(8, 2, 30.0)], EDIT),
        "masks": np.full((1, -(-vocabulary // 32)), 0x0F0F0F0F, np.int32),
    }
    got, expected = (Sampler(m, table)(records, **more) for m in (subject.make, ReferenceBackend))
    assert got.tokens.tolist() == [8, 8, 8, 8, 8, 69]
    assert got.logprobs.keys() == {1, 2, 3, 4, 5}
    for i, report in expected.logprobs.items():
        assert got.logprobs[i].chosen == pytest.approx(report.chosen, abs=1e-4)
        np.testing.assert_allclose(got.logprobs[i].top_logprobs, report.top_logprobs, atol=1e-4)
        tokens, logits = got.logprobs[i].top_tokens, np.float16(table[i])
        assert len(set(tokens)) == len(report.top_tokens)
        np.testing.assert_array_equal(logits[tokens], logits[report.top_tokens])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_gives_no_token(subject, value):
    table = normal(ROWS, 333)
    table[0, 332] = value
    records = outputs([0, 0, 0], temperature=[0, 1, 1], forced=[-1, -1, 5], num_logprobs=2)
    got = Sampler(subject.make, table)(records)
    assert got.tokens.tolist() == [NO_TOKEN] * 3
    assert not got.logprobs


def test_a_failed_row_leaves_the_others(subject):
    masks = np.int32([[0, 0], [0, 1 << 7]])
    records = outputs(range(4), temperature=1, mask=[1, 1, 0, 1])
    got = Sampler(subject.make, normal(40))(records, spoiled=[1], masks=masks)
    assert got.tokens.tolist() == [39, NO_TOKEN, NO_TOKEN, 39]


def test_a_step_without_outputs_returns_none(subject):
    sample = Sampler(subject.make, np.arange(40))
    assert [len(sample(outputs(rows)).tokens) for rows in ([], [3], [])] == [0, 1, 0]


def test_last_sample_feeds_a_step_queued_before_its_result(subject):
    """Token t embeds as one-hot row t, which the head maps to t first and t + 1 second."""

    def model(ops):
        table = ops.matrix(halves(np.eye(HIDDEN)))
        head = ops.matrix(halves(np.eye(HIDDEN, k=-1) + np.eye(HIDDEN) * 2))
        norm = Norm(ops.vector(np.full(HIDDEN, 1 / 8, np.float32)), 0.0)

        def forward(frame):
            ops.look_up(frame, table)
            if len(frame.batch.outputs):
                ops.sample(frame, *ops.linear(ops.norm_outputs(frame, norm), [head]))
            ops.release()

        return forward

    runner, sequences, pending = Runner(subject.make, model, HIDDEN), Sequences(), []
    for slots, tokens, remembered in [
        ([2, 5], [10, 30], [2, 5]),
        ([5, 2], [LAST_SAMPLE, LAST_SAMPLE], [5, -1]),
        ([2, 5, 0], [LAST_SAMPLE, LAST_SAMPLE, 50], [2, 5, 0]),
    ]:
        # Only the penalty on the row's own input token stops it from being repeated.
        records = outputs(range(len(slots)), slot=remembered, presence_penalty=5)
        batch = sequences.batch(dict.fromkeys(slots, 1), tokens=np.int32(tokens), outputs=records)
        frame = runner.backend.upload(batch)
        runner.run(frame)
        pending.append(runner.backend.outputs(frame))
    assert [wait().tokens.tolist() for wait in pending] == [[11, 31], [32, 12], [12, 33, 51]]
