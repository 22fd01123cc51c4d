"""The records of a step, declared once for Python, C and CUDA.

NumPy's types, the scheduler's bytes and the kernels' `records.h` are all made from these classes.
The C build runs this file before anything is installed, so it imports only the standard library.
"""

# A field may be named `count`, like a method of tuples.
# mypy: disable-error-code="assignment"

import struct
from enum import IntEnum
from typing import Annotated, Any, NamedTuple, get_args

PAGE_TOKENS = 16
# A sliding layer's keys are a ring of pages in the slot, with room for this many tokens besides the
# window. So as many may be written and then given up.
WINDOW_SLACK = 32
# In `Batch.tokens`: the token last sampled for this sequence's slot, which only the device knows
# yet. Valid only on a stage that holds the whole model.
LAST_SAMPLE = -1
# In `Outputs.tokens`: the row's logits held a NaN or an infinity, or no token was allowed.
NO_TOKEN = -2
# In `Batch.tokens`, REMEMBERED - n is the token last sampled by an output whose `slot` was n. It
# has room for `Limits.drafts` more than one token for each slot.
REMEMBERED = -3
# Filters hold the scores that they change within this, so that no difference overflows.
LARGEST_SCORE = 1e30

# A field is C's int or float, or else the C type that it is annotated with.
Unsigned = Annotated[int, "unsigned"]
Long = Annotated[int, "long long"]
_CODES = {"int": "i", "unsigned": "I", "float": "f", "long long": "q"}


class Sequence(NamedTuple):
    """Its rows are consecutive, and sequences follow each other without gaps.

    Recurrent state cannot be rewound, so it stops short of `tentative` rows. Their inputs go to a
    journal instead, from which the next step replays those that were accepted. Neither number is
    above `Limits.drafts`, and with either, `count` is at most one more than that.
    """

    row: int  # first row in `Batch.tokens`
    count: int  # at least 1
    position: int  # of the first row; at 0, the slot's recurrent state counts as zero
    slot: int
    pages: int  # start in `Batch.pages` of a table that covers position + count tokens
    replay: int = 0  # rows just before `position` that the state has yet to take in
    tentative: int = 0  # the last so many of the replayed rows and its own


class Place(NamedTuple):
    """A row's place, where pictures set that apart from its position in the cache."""

    time: int  # the three positions by which `Rope.sections` turn
    down: int
    across: int
    sight: int  # the first key that it must not see: in a whole picture, the one after that


class Output(NamedTuple):
    """A row that needs logits. The defaults take the likeliest token and change nothing.

    The sampler follows llama.cpp's order:
      1. add each edit's bias, and drop tokens outside the mask;
      2. for a token seen n > 0 times, divide a positive logit by `repeat_penalty` or multiply a
         negative one, then subtract presence_penalty + n * frequency_penalty. n is the edit's
         count, plus one for the row's own input token, which the engine may not know yet;
      3. keep the top k, then the fewest of those whose share of their mass reaches top p, then
         those at least min p times as likely as the best. A token that ties with a kept one stays;
      4. take the largest logit / temperature + gumbel(seed, position, token), as `reference` has
         it, or at temperature 0 the largest logit, the lowest id among equals.

    An output with filters runs those, in their order, in place of 2 and 3.
    """

    row: int
    position: int  # of that row
    slot: int = -1  # remembers the token for LAST_SAMPLE
    forced: int = -1  # a token to return instead of sampling, to score a prompt
    seed: Unsigned = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    edits: int = 0  # start in `Batch.edits`
    num_edits: int = 0
    mask: int = -1  # row of `Batch.masks`
    num_logprobs: int = -1  # alternatives to report, at most the vocabulary; -1 for no report
    filters: int = 0  # start in `Batch.filters`
    num_filters: int = 0
    repeats: int = 0  # start in `Batch.repeats`; no two outputs share one
    num_repeats: int = 0


class Edit(NamedTuple):
    """Tokens are distinct within one output's edits. A bias of -inf bans the token."""

    token: int
    count: int = 0
    bias: float = 0.0


class FilterKind(IntEnum):
    """Each works on the tokens that are left. A token that ties with a kept one stays."""

    PENALTIES = 0  # those of `Output`
    DRY = 1  # subtracts the penalty of each `Repeat` that follows the row's input token
    TOP_K = 2  # keeps the best `keep`
    TOP_P = 3
    MIN_P = 4
    # Keeps those within `value` standard deviations of the best score, whatever `keep` is.
    TOP_N_SIGMA = 5
    # As top p, but takes first the tokens whose score is nearest to the expected score.
    TYPICAL_P = 6
    # Of those with a probability of at least `value`, drops all but the least likely. It drops
    # none if fewer than `keep` tokens would be left.
    XTC = 7


class Activation(IntEnum):
    """How a gate's value g and an up value u make one."""

    SILU = 0  # silu(g) u
    GELU = 1  # gelu(g) u, in the form with tanh
    CLAMPED = 2  # g sigmoid(1.702 g) (u + 1), with g at most 7 and u within -7 .. 7
    RELU = 3  # max(g, 0) u


class Filter(NamedTuple):
    """One sampler of a chain. It acts as if the scores had been divided by `temperature`."""

    kind: int
    value: float = 0.0
    keep: int = 0  # tokens, at least
    temperature: float = 1.0


class Repeat(NamedTuple):
    """DRY's penalty on `token`, if the row's input is `after`. An output has no pair twice."""

    after: int
    token: int
    penalty: float
    logit: float = 0.0  # scratch for the sampler


class Candidate(NamedTuple):
    """What a sampler reports of one token."""

    token: int
    value: float


def codes(record: Any) -> list[tuple[str, str]]:
    """Each field's name, and its code for `struct` and NumPy."""
    return [(name, "Q" if "*" in kind else _CODES[kind]) for name, kind in _c_types(record)]


def packer(record: Any) -> struct.Struct:
    return struct.Struct("".join(code for _, code in codes(record)))


def c_header(*more: Any) -> str:
    """`records.h`, followed by the records of one back end."""
    constants = {"PAGE_TOKENS": PAGE_TOKENS, "LAST_SAMPLE": LAST_SAMPLE, "NO_TOKEN": NO_TOKEN}
    constants["REMEMBERED"] = REMEMBERED
    constants |= {f"FILTER_{kind.name}": kind.value for kind in FilterKind}
    constants |= {f"ACTIVATION_{kind.name}": kind.value for kind in Activation}
    constants["WINDOW_SLACK"] = WINDOW_SLACK
    lines = ["#pragma once", *(f"#define {name} ({value})" for name, value in constants.items())]
    lines.append(f"#define LARGEST_SCORE {LARGEST_SCORE}f")
    for record in (Sequence, Place, Output, Edit, Filter, Repeat, Candidate, *more):
        title = record.__name__
        fields = " ".join(f"{kind} {name};" for name, kind in _c_types(record))
        lines.append(f"typedef struct {title} {{ {fields} }} {title};")
    return "\n".join(lines) + "\n"


def _c_types(record: Any) -> list[tuple[str, str]]:
    return [
        (name, get_args(kind)[1] if get_args(kind) else kind.__name__)
        for name, kind in record.__annotations__.items()
    ]
