"""What one step computes and what it returns, as host arrays."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

PAGE_TOKENS = 16
# In `Batch.tokens`: the token last sampled for this sequence's slot, which only the device knows
# yet. Valid only on a stage that holds the whole model.
LAST_SAMPLE = -1
# In `Outputs.tokens`: the row's logits held a NaN or an infinity, or no token was allowed.
NO_TOKEN = -2

# One record per sequence. Its rows are consecutive, and sequences follow each other without gaps.
SEQUENCE = np.dtype(
    [
        ("row", "i4"),  # first row in `Batch.tokens`
        ("count", "i4"),  # number of rows, at least 1
        ("position", "i4"),  # of the first row; at 0, the slot's recurrent state counts as zero
        ("slot", "i4"),
        ("pages", "i4"),  # start in `Batch.pages` of a table that covers position + count tokens
    ]
)

# One record per row that needs logits. The sampler follows llama.cpp's order:
#   1. add each edit's bias, and drop tokens outside the mask;
#   2. for a token seen n > 0 times, divide a positive logit by `repeat_penalty` or multiply a
#      negative one, then subtract presence_penalty + n * frequency_penalty. n is the edit's count,
#      plus one for the row's own input token, which the engine may not know yet;
#   3. keep the top k, then the fewest of those whose share of their mass reaches top p, then those
#      at least min p times as likely as the best. A token that ties with a kept one is kept;
#   4. take the largest logit / temperature + gumbel(seed, position, token), as `reference` has it,
#      or at temperature 0 the largest logit, the lowest id among equals.
OUTPUT = np.dtype(
    [
        ("row", "i4"),
        ("position", "i4"),  # of that row
        ("slot", "i4"),  # remembers the token for LAST_SAMPLE; -1 for none
        ("forced", "i4"),  # a token to return instead of sampling, to score a prompt; or -1
        ("seed", "u4"),
        ("temperature", "f4"),
        ("top_k", "i4"),  # 0 is off
        ("top_p", "f4"),  # 1 is off
        ("min_p", "f4"),  # 0 is off
        ("repeat_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("edits", "i4"),  # start in `Batch.edits`
        ("num_edits", "i4"),
        ("mask", "i4"),  # row of `Batch.masks`, or -1
        ("num_logprobs", "i4"),  # alternatives to report, at most the vocabulary; -1 for no report
    ]
)

# Tokens are distinct within one output's edits. A bias of -inf bans the token.
EDIT = np.dtype([("token", "i4"), ("count", "i4"), ("bias", "f4")])


@dataclass(frozen=True)
class Limits:
    """The most that a stage is ever asked for. It sizes caches and buffers from these."""

    step_tokens: int  # rows in a batch
    outputs: int  # sequences in a batch, and also its outputs
    pages: int  # page ids are 0 .. pages - 1
    slots: int  # slot ids are 0 .. slots - 1, snapshots included
    context: int  # tokens in a sequence
    kv_type: str = "f16"  # or "q8_0"


@dataclass(frozen=True)
class Batch:
    """The work of one step. Sequences of one row come before all longer ones."""

    tokens: Ints
    sequences: NDArray[np.void]
    pages: Ints
    outputs: NDArray[np.void] = field(default_factory=lambda: np.empty(0, OUTPUT))
    edits: NDArray[np.void] = field(default_factory=lambda: np.empty(0, EDIT))
    # [masks, ceil(vocabulary / 32)]: bit t % 32 of word t // 32 allows token t.
    masks: Ints = field(default_factory=lambda: np.empty((0, 0), np.int32))
    # [copies, 2]: recurrent state to copy from slot to slot, in order, before anything else.
    slot_copies: Ints = field(default_factory=lambda: np.empty((0, 2), np.int32))
    # Whether the last stage also returns every row after the final norm.
    embeddings: bool = False

    @classmethod
    def stand_in(cls, outputs: int) -> "Batch":
        """For recording, which asks of a batch only whether it has outputs."""
        nothing = np.empty(0, np.int32)
        return cls(nothing, np.empty(0, SEQUENCE), nothing, np.zeros(outputs, OUTPUT))


@dataclass(frozen=True)
class Logprobs:
    """The model's own log-probabilities at one row, before any bias, mask or sampler."""

    chosen: float
    top_tokens: Ints  # most likely first
    top_logprobs: Floats


@dataclass(frozen=True)
class Outputs:
    """One token per record of `Batch.outputs`."""

    tokens: Ints
    logprobs: dict[int, Logprobs]  # by index in `tokens`, where a report was asked for
