"""However a batch is cut into spans, each row sees each of its keys once."""

import numpy as np
import pytest

from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.cuda.spans import SpanCutter, find_shared_starts
from tests.support.batches import Sequences

LIMITS = Limits(step_tokens=2048, outputs=16, pages=8192, slots=16, context=1 << 17)


def cells(batch, table, keys):
    keys = np.asarray(keys, int)
    return (batch.pages[table + keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS).tolist()


def assert_each_key_is_seen_once(batch, decodes, prefills, members, parts, most_rows):
    rows = len(batch.tokens)
    seen, pieces = [[] for _ in range(rows)], [[] for _ in range(rows)]
    for member, count, position, table, begin, end, piece in [*decodes, *prefills]:
        assert begin % PAGE_TOKENS == 0 and begin < end and count <= most_rows
        for i, row in enumerate(members[member : member + count]):
            seen[row] += cells(batch, table, range(begin, min(end, position + i + 1)))
            pieces[row].append(piece)
    for first, count, position, _, table, *_ in batch.sequences:
        for i in range(count):
            assert sorted(seen[first + i]) == sorted(cells(batch, table, range(position + i + 1)))
    used = [
        first + piece % count
        for (first, count), own in zip(parts, pieces, strict=False)
        for piece in own
    ]
    assert sorted(used) == list(range(parts["count"].sum()))
    assert all(len(own) == 1 for own in pieces[len(parts) :])


@pytest.mark.parametrize("seed", range(40))
def test_spans_cover_every_key_once_and_fit_their_grids(seed):
    rng, sequences = np.random.default_rng(seed), Sequences(LIMITS)
    slots = range(rng.integers(1, 9))
    sequences.batch({10: 9000, 11: 9000})
    for slot in slots:
        sequences.fork(rng.choice([10, 10, 11]), slot, int(rng.choice([0, 700, 8500, 8900])))
        sequences.lengths[slot] += int(rng.choice([0, 15, 300]))
    batch = sequences.batch({slot: int(rng.choice([1, 1, 1, 1, 2, 17])) for slot in slots})
    cutter, cuts_prefill = SpanCutter(*rng.integers(1, 100, 2), rng.choice([2, 16])), seed % 2
    decodes, prefills, members, parts = cutter.cut(batch, find_shared_starts(batch), cuts_prefill)

    rows = len(batch.tokens)
    assert len(decodes) <= cutter.decode_spans + len(slots)
    whole = rows // cutter.span_rows + min(len(slots), rows // 2)
    assert len(prefills) <= whole + cutter.prefill_spans
    most_parts = cutter.decode_spans + len(slots) + len(parts)
    assert parts["count"].sum() <= most_parts + cutter.prefill_spans * cutter.span_rows
    assert_each_key_is_seen_once(batch, decodes, prefills, members, parts, cutter.span_rows)


@pytest.mark.parametrize("seed", range(20))
def test_a_brief_step_has_decoding_spans_only(seed):
    rng, sequences = np.random.default_rng(seed), Sequences(LIMITS)
    counts = [[8], [4], [1, 3, 4], [1, 1, 1, 1, 3], [1] * 8][seed % 5]
    sequences.batch({10: 9000})
    for slot in range(len(counts)):
        sequences.fork(10, slot, int(rng.choice([0, 8500, 8900])))
    batch = sequences.batch(dict(enumerate(counts)))
    cutter = SpanCutter(rng.integers(1, 100), brief_rows=rng.choice([1, 3, 16]))
    spans = cutter.cut(batch, find_shared_starts(batch), cuts_prefill=True, brief=True)
    assert len(spans.decode_spans) <= cutter.decode_spans + 2 * sum(counts)
    assert not len(spans.prefill_spans) and len(spans.parts) == sum(counts)
    assert_each_key_is_seen_once(batch, *spans, cutter.brief_rows)


def test_a_shared_start_is_read_once():
    sequences = Sequences(LIMITS)
    sequences.batch({0: 8000})
    for slot in range(1, 16):
        sequences.fork(0, slot, 8000)
    batch = sequences.batch(dict.fromkeys(range(16), 1))
    decodes, prefills, *_ = SpanCutter(99, 33, 16).cut(batch, find_shared_starts(batch), True)
    assert sum(span["end"] - span["begin"] for span in [*decodes, *prefills]) == 8000 + 16
