"""What the CUDA kernels are told of a step, besides the records that all back ends share."""

# A field may be named `count`, like a method of tuples.
# mypy: disable-error-code="assignment"

from typing import Annotated, NamedTuple

from shardline.kernels import records
from shardline.kernels.records import Long


class Row(NamedTuple):
    token: int
    position: int
    cell: int  # page * PAGE_TOKENS + place in the page
    sequence: int
    ends_chunk: int  # whether it is the last of several rows of its sequence


class Span(NamedTuple):
    """A piece of attention: `count` rows against the keys `begin` .. `end` - 1 of a page table."""

    member: int  # the first of its rows in `Step.members`
    count: int
    position: int  # of its first row, or `end` if all rows see every key
    pages: int  # where that table starts; with a window, the sequence
    begin: int
    end: int
    piece: int  # which of each row's Parts it makes; a negative one counts from their end


class Parts(NamedTuple):
    """The partial results that make up one row's attention."""

    first: int
    count: int


class Step(NamedTuple):
    """It lies at a fixed address, so that a recorded graph serves any batch of its size.

    Each kind of attention has one of its own, which differs in the spans and their parts.
    """

    rows: Annotated[int, "Row*"]
    sequences: Annotated[int, "const Sequence*"]
    pages: Annotated[int, "const int*"]
    # The sequences of one row, each cut along its keys.
    decode_spans: Annotated[int, "const Span*"]
    # The longer ones, cut along their rows, and in a small step along their keys too. So are the
    # starts that sequences of one row share.
    prefill_spans: Annotated[int, "const Span*"]
    members: Annotated[int, "const int*"]  # all rows in order, then those of each shared start
    # Of the first `num_merged` rows; the others are written whole.
    parts: Annotated[int, "const Parts*"]
    outputs: Annotated[int, "const Output*"]
    edits: Annotated[int, "Edit*"]
    masks: Annotated[int, "const unsigned*"]
    filters: Annotated[int, "const Filter*"]
    repeats: Annotated[int, "Repeat*"]
    num_rows: Long
    num_sequences: Long
    num_merged: Long
    num_decode_spans: Long
    num_prefill_spans: Long
    num_outputs: Long
    mask_words: Long
    places: Annotated[int, "const Place*"] = 0  # null if all rows are plain
    pictured: Annotated[int, "const int*"] = 0
    num_pictured: Long = 0
    kept: Annotated[int, "const int*"] = 0  # the rows whose last states are read
    num_kept: Long = 0


def c_header() -> str:
    return records.c_header(Row, Span, Parts, Step)
