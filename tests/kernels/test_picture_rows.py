"""Rows that are a picture's: their values, their three positions, and what they see."""

from dataclasses import replace

import numpy as np
import pytest

from shardline.kernels.batch import PLACE
from shardline.kernels.reference.backend import ReferenceBackend
from tests.kernels.harness import Runner, compare, normal, random_matrix, random_norm
from tests.kernels.test_attention import SOURCE, attention
from tests.support.batches import LIMITS, Sequences

# For each step: the rows of each slot, and pictures as a slot and a range of its rows.
STEPS = [
    ({0: 1}, [(0, 0, 1)]),
    ({0: 1, 1: 30, 2: 9}, [(1, 3, 19), (1, 21, 30), (2, 0, 9)]),
    ({0: 1, 1: 1, 2: 150}, [(2, 5, 141)]),
    ({0: 1, 1: 1, 2: 1}, []),
    ({1: 1, 2: 290}, [(2, 1, 17), (2, 30, 286)]),
    ({2: 40}, [(2, 20, 36)]),
    ({0: 1, 2: 5}, [(2, 0, 4)]),
    ({0: 3, 2: 2}, []),
]


def batches(parts=1, whole=False):
    sequences, rng = Sequences(), np.random.default_rng(0)
    for counts, pictures in STEPS:
        batch = sequences.batch(counts)
        records, places = batch.sequences, np.empty(len(batch.tokens), PLACE)
        for name in ("time", "down", "across"):
            places[name] = rng.integers(0, 40, len(places))
        shifts = np.repeat(records["position"] - records["row"], records["count"])
        places["sight"], rows = shifts + np.arange(len(places)) + 1, []
        for slot, start, stop in pictures:
            own = records["row"][records["slot"] == slot] + np.arange(start, stop)
            rows += own.tolist()
            if whole:
                places["sight"][own] = places["sight"][own[-1]]
        features = normal(len(rows), parts * SOURCE, seed=len(rows))
        yield replace(batch, places=places, pictured=np.int32(rows), features=features)
    yield sequences.batch({0: 1, 1: 5})


def test_features_replace_rows_and_are_added_between_layers(subject):
    def model(ops):
        norm, matrix = random_norm(ops, SOURCE), random_matrix(ops, SOURCE, SOURCE)

        def forward(frame):
            ops.add_normed(frame, [], None, 3.0)
            for part in range(3):
                ops.add_features(frame, part)
                ops.add_linear(frame, ops.norm(frame.hidden, norm), matrix)
                ops.release()

        return forward

    compare(subject, model, SOURCE, batches(3), limits=replace(LIMITS, picture_parts=3))


@pytest.mark.parametrize(("size", "pairs", "sections"), [(128, 64, (20, 20)), (256, 32, (11, 10))])
def test_pairs_turn_by_time_line_and_column(subject, size, pairs, sections):
    model = attention(2, 1, size, pairs, sections=sections)
    compare(subject, model, SOURCE, batches(), limits=replace(LIMITS, picture_parts=1))


@pytest.mark.parametrize(("size", "window"), [(128, 0), (128, 32), (256, 0), (256, 300)])
def test_rows_see_their_whole_picture(subject, size, window):
    model = attention(4, 2, size, 32, window=window)
    limits = replace(LIMITS, picture_parts=1, whole_pictures=True)
    compare(subject, model, SOURCE, batches(whole=True), limits=limits)


@pytest.mark.parametrize("whole", [False, True])
def test_a_row_depends_on_later_ones_only_within_a_whole_picture(whole):
    def added(changed):
        x = normal(len(batch.tokens), SOURCE)
        x[changed] += 1
        return Runner(ReferenceBackend, attention(2, 1, 64, 32), SOURCE).added(batch, x)

    _, batch, *_ = batches(whole=whole)
    moved = np.abs(added([1 + 10]) - added([])).max(1) > 1e-4  # slot 1 begins at row 1
    assert moved.nonzero()[0].tolist() == list(range(1 + (3 if whole else 10), 1 + 30))
