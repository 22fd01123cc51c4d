"""Cuts a batch's attention into spans, each of which is some rows against some of their keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import PAGE_TOKENS, Batch, Ints, Records
from shardline.kernels.cuda.records import Parts, Span
from shardline.kernels.records import codes

SPAN, PARTS = (np.dtype(codes(record)) for record in (Span, Parts))
# In a span. Those of shared starts are few, which leaves most of the device to the rows' own keys.
_LEAST_DECODE_KEYS, _LEAST_PREFILL_KEYS, _LEAST_START_KEYS = 32, 256, 1024
# A start is read once for all its sequences if it is this long, and that saves this many keys.
_LEAST_SHARED_KEYS, _LEAST_SAVED_KEYS = 512, 8192


class SharedStart(NamedTuple):
    """Sequences of one row whose first pages are the same."""

    rows: NDArray[np.intp]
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
    window: int = 0

    def cut(self, batch: Batch, shared: list[SharedStart], cuts_prefill: bool) -> Spans:
        shared = [] if self.window else shared  # each sequence has a ring of its own
        decodes = int(np.count_nonzero(batch.sequences["count"] == 1))
        whole = self._cut_rows(batch.sequences)
        if len(batch.pictured):
            whole["end"] = batch.places["sight"][whole["member"] + whole["count"] - 1]
        own, prompts = whole[:decodes], whole[decodes:]
        members, starts = [np.arange(len(batch.tokens))], []
        for rows, keys in shared:
            own["begin"][rows] = keys
            first, table = sum(map(len, members)), own["pages"][rows[0]]
            for at in range(0, len(rows), self.span_rows):
                count = min(self.span_rows, len(rows) - at)
                starts.append(Span(first + at, count, keys, table, 0, keys, 0))
            members.append(rows)
        order = np.concatenate(members).astype(np.int32)

        counts = np.zeros(len(batch.tokens) if cuts_prefill else decodes, np.int32)
        own = _cut_keys(own, self.decode_spans, _LEAST_DECODE_KEYS, order, counts)
        if starts or (cuts_prefill and len(prompts)):
            cut, kept = np.array(starts, SPAN), prompts
            if cuts_prefill:
                cut, kept = np.concatenate([cut, prompts]), prompts[:0]
            least = _LEAST_PREFILL_KEYS if len(cut) > len(starts) else _LEAST_START_KEYS
            cut = _cut_keys(cut, self.prefill_spans, least, order, counts)
            prompts = np.concatenate([cut, kept])
        parts = np.empty(len(counts), PARTS)
        parts["first"], parts["count"] = counts.cumsum() - counts, counts
        longest_first = np.argsort(prompts["begin"] - prompts["end"], kind="stable")
        return Spans(own, prompts.take(longest_first), order, parts)

    def _cut_rows(self, sequences: Records) -> Records:
        """Each span has all the keys that it may see."""
        owners, index = enumerate_runs(-(-sequences["count"] // self.span_rows))
        whole, skipped = sequences.take(owners), index * self.span_rows
        spans = np.zeros(len(owners), SPAN)
        spans["member"], spans["position"] = whole["row"] + skipped, whole["position"] + skipped
        spans["count"] = np.minimum(whole["count"] - skipped, self.span_rows)
        spans["pages"], spans["end"] = whole["pages"], spans["position"] + spans["count"]
        if self.window:
            oldest = np.maximum(spans["position"] + 1 - self.window, 0)
            spans["pages"], spans["begin"] = owners, oldest - oldest % PAGE_TOKENS
        return spans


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
                found.append(SharedStart(rows, keys))
    return found


def _cut_keys(whole: Records, wanted: int, least_keys: int, members: Ints, counts: Ints) -> Records:
    """Share `wanted` pieces among the spans by length, and cut each evenly at page borders.

    Each span gets at least one. They are added to the `counts` of the span's rows.
    """
    lengths = (whole["end"] - whole["begin"]).astype(np.int64)
    pieces = np.maximum(lengths * wanted // max(lengths.sum(), least_keys * wanted), 1)
    owners, index = enumerate_runs(pieces)
    spans, pages, cuts = whole.take(owners), -(-lengths[owners] // PAGE_TOKENS), pieces[owners]
    ends = spans["begin"] + (index + 1) * pages // cuts * PAGE_TOKENS
    spans["begin"] += index * pages // cuts * PAGE_TOKENS
    spans["end"] = np.minimum(ends, spans["end"])
    # Rows that share keys differ in their own number of pieces, so these count back from the last.
    spans["piece"] = np.where(spans["member"] < len(counts), index, ~index)

    owners, index = enumerate_runs(whole["count"])
    counts[members[whole["member"][owners] + index]] += pieces[owners]
    return spans


def enumerate_runs(counts: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For runs of these lengths laid end to end: each item's run, and its place in the run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
