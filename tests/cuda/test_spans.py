"""However a batch is cut into spans, each row sees each of its keys once."""

import ctypes

import numpy as np
import pytest

from shardline.kernels.batch import Limits
from shardline.kernels.cuda.records import Step
from shardline.kernels.cuda.step import PARTS, PREFILL_SPAN_ROWS, ROW, SPAN, Bucket, StepTables
from shardline.kernels.records import codes
from tests.support.batches import Sequences
from tests.support.emulator import EmulatedDevice

LIMITS = Limits(step_tokens=2048, outputs=16, pages=8192, slots=16, context=1 << 17)


def table(pointer, count, dtype):
    return np.frombuffer(ctypes.string_at(pointer, count * dtype.itemsize), dtype)


@pytest.mark.parametrize("seed", range(40))
def test_spans_cover_every_key_once_and_fit_their_grids(seed):
    rng, sequences, tables = (
        np.random.default_rng(seed),
        Sequences(LIMITS),
        StepTables(EmulatedDevice()),
    )
    slots = range(rng.integers(1, 9))
    sequences.lengths = {slot: int(rng.choice([0, 15, 700, 9000])) for slot in slots}
    batch = sequences.batch({slot: int(rng.choice([1, 1, 2, 64, 65, 150])) for slot in slots})
    bucket = Bucket.of(len(batch.tokens), len(batch.tokens) > len(slots), LIMITS)
    tables.decode_spans, tables.prefill_spans = rng.integers(1, 100, 2)
    tables.upload(batch, bucket)

    step = Step(*table(tables.pointer, 1, np.dtype(codes(Step))).item())
    positions = table(step.rows, step.num_rows, ROW)["position"]
    decodes = table(step.decode_spans, step.num_decode_spans, SPAN)
    prefills = table(step.prefill_spans, step.num_prefill_spans, SPAN)
    assert len(decodes) <= tables.decode_spans + bucket.sequences
    assert len(prefills) <= bucket.prefill_spans + tables.prefill_spans * bucket.cuts_prefill
    keys, parts = [[] for _ in positions], [[] for _ in positions]
    for row, count, position, _, begin, end, part in [*decodes, *prefills]:
        assert begin % 16 == 0 and begin < end and count <= PREFILL_SPAN_ROWS
        for i in range(count):
            keys[row + i] += range(begin, min(end, position + i + 1))
            parts[row + i].append(part + i)
    assert keys == [list(range(position + 1)) for position in positions]
    merged = [
        list(range(first, first + n * by, by))
        for first, by, n in table(step.parts, step.num_merged, PARTS)
    ]
    assert merged == parts[: len(merged)]
    used = sorted(part for row in merged for part in row)
    assert used == list(range(len(used)))
