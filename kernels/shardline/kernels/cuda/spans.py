"""Cuts a batch's attention into spans, each of which is some rows against some of their keys."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import PAGE_TOKENS, Batch, Ints, Records
from shardline.kernels.cuda.records import Parts, Span
from shardline.kernels.records import codes

SPAN, PARTS = (np.dtype(codes(record)) for record in (Span, Parts))
_BEGIN, _END = map(Span._fields.index, ("begin", "end"))
# In a span. Those of shared starts are few, which leaves most of the device to the rows' own keys.
_LEAST_DECODE_KEYS, _LEAST_PREFILL_KEYS, _LEAST_START_KEYS = 32, 256, 1024
# A start is read once for all its sequences if it is this long, and that saves this many keys.
_LEAST_SHARED_KEYS, _LEAST_SAVED_KEYS = 512, 8192


class SharedStart(NamedTuple):
    """Sequences of one row whose first pages are the same."""

    rows: list[int]
    keys: int


class Spans(NamedTuple):
    """Tables of `records.Step`."""

    decode_spans: Records
    prefill_spans: Records
    members: Ints
    parts: Records


@dataclass
class SpanCutter:
    """Attention sets the fields as it is recorded."""

    decode_spans: int = 1  # that fill the device
    prefill_spans: int = 1
    span_rows: int = 64  # at most
    brief_rows: int = 1  # the same, in a step whose spans are all for decoding
    window: int = 0

    def cut(
        self, batch: Batch, shared: list[SharedStart], cuts_prefill: bool, brief: bool = False
    ) -> Spans:
        """In plain Python: NumPy takes several times as long over the few spans of one stream."""
        shared = [] if self.window else shared  # each sequence has a ring of its own
        most_rows = self.brief_rows if brief else self.span_rows
        own, prompts = self._cut_rows(batch.sequences, most_rows)
        if len(batch.pictured):
            sights = batch.places["sight"].tolist()
            prompts = [span._replace(end=sights[span.member + span.count - 1]) for span in prompts]
        members, starts = list(range(len(batch.tokens))), []
        for rows, keys in shared:
            for row in rows:
                own[row] = own[row]._replace(begin=keys)
            first, table = len(members), own[rows[0]].pages
            for at in range(0, len(rows), most_rows):
                count = min(most_rows, len(rows) - at)
                starts.append(Span(first + at, count, keys, table, 0, keys, 0))
            members += rows

        counts = [0] * (len(batch.tokens) if cuts_prefill else len(own))
        if brief:
            own, starts, prompts = own + starts + prompts, [], []
        decodes = _cut_keys(own, self.decode_spans, _LEAST_DECODE_KEYS, members, counts)
        cut, kept = (starts + prompts, []) if cuts_prefill else (starts, prompts)
        least = _LEAST_PREFILL_KEYS if len(cut) > len(starts) else _LEAST_START_KEYS
        prefills = [*_cut_keys(cut, self.prefill_spans, least, members, counts), *kept]
        prefills.sort(key=lambda span: span[_BEGIN] - span[_END])  # the longest first
        parts = zip(accumulate(counts, initial=0), counts, strict=False)
        tables = _table(decodes, SPAN), _table(prefills, SPAN)
        return Spans(*tables, np.array(members, np.int32), _table(parts, PARTS))

    def _cut_rows(self, sequences: Records, most_rows: int) -> tuple[list[Span], list[Span]]:
        """Of the sequences of one row, and of the others. A span has all the keys it may see."""
        own: list[Span] = []
        prompts: list[Span] = []
        for number, (row, count, position, _, table, *_) in enumerate(sequences.tolist()):
            for skipped in range(0, count, most_rows):
                rows, first, begin = min(count - skipped, most_rows), position + skipped, 0
                if self.window:
                    oldest = max(first + 1 - self.window, 0)
                    table, begin = number, oldest - oldest % PAGE_TOKENS
                span = Span(row + skipped, rows, first, table, begin, first + rows, 0)
                (own if count == 1 else prompts).append(span)
        return own, prompts


def find_shared_starts(batch: Batch) -> list[SharedStart]:
    sequences = batch.sequences
    if len(sequences) < 2:
        return []
    (long,) = np.nonzero((sequences["count"] == 1) & (sequences["position"] >= _LEAST_SHARED_KEYS))
    marks = batch.pages[sequences["pages"][long] + (_LEAST_SHARED_KEYS // PAGE_TOKENS - 1)]
    if len(set(marks.tolist())) == len(marks):
        return []
    found = []
    for mark in np.unique(marks):
        rows = long[marks == mark]
        most = int(sequences["position"][rows].min()) // PAGE_TOKENS
        if (len(rows) - 1) * most * PAGE_TOKENS >= _LEAST_SAVED_KEYS:
            tables = batch.pages[sequences["pages"][rows, None] + np.arange(most)]
            keys = PAGE_TOKENS * int(np.append((tables == tables[0]).all(0), False).argmin())
            if (len(rows) - 1) * keys >= _LEAST_SAVED_KEYS:
                found.append(SharedStart(rows.tolist(), keys))
    return found


def _cut_keys(
    whole: list[Span], wanted: int, least_keys: int, members: list[int], counts: list[int]
) -> list[tuple[int, ...]]:
    """Share `wanted` pieces among the spans by length, and cut each evenly at page borders.

    Each span gets at least one. They are added to the `counts` of the span's rows.
    """
    total = max(sum(span.end - span.begin for span in whole), least_keys * wanted)
    spans: list[tuple[int, ...]] = []
    for member, count, position, table, begin, end, _ in whole:
        pieces, pages = max((end - begin) * wanted // total, 1), -((begin - end) // PAGE_TOKENS)
        # Rows that share keys differ in their number of pieces, so these count back from the last.
        flip, first = 0 if member < len(counts) else -1, begin
        for index in range(pieces):
            last = begin + (index + 1) * pages // pieces * PAGE_TOKENS
            spans.append((member, count, position, table, first, min(last, end), index ^ flip))
            first = last
        for row in members[member : member + count]:
            counts[row] += pieces
    return spans


def _table(records: Iterable[tuple[int, ...]], kind: np.dtype[Any]) -> Records:
    return np.frombuffer(array("i", chain.from_iterable(records)), kind)


def enumerate_runs(counts: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For runs of these lengths laid end to end: each item's run, and its place in the run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
