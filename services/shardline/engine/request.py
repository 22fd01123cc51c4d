"""What the gateway asks of an engine, and what it gets back."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from shardline.model.purpose import Pooling as Pooling

NOT_FINITE = "The model gave a vector that is not finite."

# Dividing a float32 logit by less than this could overflow, and the result is greedy anyway.
LEAST_TEMPERATURE = 1e-6

# llama-server's samplers in its default order, by the letters that also name them.
_LETTERS = {
    **{"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p"},
    **{"p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature"},
}
SAMPLERS = tuple(_LETTERS.values())
_SPELLINGS = {
    **{name.replace("_", joint): name for name in SAMPLERS for joint in ("_", "-", "")},
    **dict.fromkeys(("typ", "typical", "typical_p", "typical-p"), "typ_p"),
    **{"nucleus": "top_p", "temp": "temperature", **_LETTERS},
}


def sampler_names(written: Sequence[str]) -> tuple[str, ...]:
    """The `SAMPLERS` in a list of names or a string of letters.

    Other names are skipped, as in llama-server: front ends list samplers that it no longer has.
    """
    return tuple(filter(None, (_SPELLINGS.get(name.lower()) for name in written)))


class Breaker(msgspec.Struct, frozen=True, array_like=True):
    """Tokens that end a repeat for DRY: any of `heads`, followed by any of `tails` if it has some.

    Only one of a request's breakers is without tails.
    """

    heads: bytes  # ascending int32
    tails: tuple[tuple[int, ...], ...] = ()

    @property
    def size(self) -> int:
        """In tokens."""
        return len(self.heads) // 4 + sum(map(len, self.tails))


class Sampling(msgspec.Struct, frozen=True):
    """Defaults are llama-server's. `Output` and `FilterKind` in `kernels.records` say more."""

    seed: int = 0  # 32 bits; the gateway draws one when the client gives none
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64  # tokens that the penalties look back on, prompt included; -1 is all
    logit_bias: dict[int, float] = {}  # -inf bans a token
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    min_keep: int = 0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # as `repeat_last_n`
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    samplers: tuple[str, ...] = SAMPLERS  # those that run, in order; see `sampler_names`
    breakers: tuple[Breaker, ...] = ()  # the gateway makes these of `dry_sequence_breakers`

    def active(self) -> list[str]:
        """Those of `samplers` whose values do not turn them off."""
        penalties = (self.repeat_penalty, self.presence_penalty, self.frequency_penalty)
        is_on = {
            "penalties": self.repeat_last_n != 0 and penalties != (1, 0, 0),
            "dry": self.dry_multiplier != 0 and self.dry_base >= 1 and self.dry_penalty_last_n != 0,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typ_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": self.temperature != 1,
        }
        return [name for name in self.samplers if is_on[name]]


class Constraint(msgspec.Struct, frozen=True):
    """An llguidance grammar that is known to compile, and has the line `grammar.NO_FORCING`."""

    grammar: str
    # The grammar binds only after the reply has produced this token, which ends its thinking.
    after_token: int | None = None
    is_costly: bool = False  # to compile, so it gives way to other work


class Picture(msgspec.Struct, frozen=True, array_like=True):
    """What the tower sees at once. In the prompt, any valid tokens hold the places of its rows."""

    start: int  # of its rows in the prompt
    grid: tuple[int, int]  # its rows, down and across
    size: tuple[int, int]  # its pixels, down and across
    pixels: bytes  # RGB, line by line
    digest: bytes  # of the size and the pixels

    @property
    def rows(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def stop(self) -> int:
        return self.start + self.rows


class Request(msgspec.Struct, frozen=True):
    """One sequence to generate or embed. It fits the context and its ids are in the vocabulary."""

    prompt: list[int]
    max_tokens: int  # 0 computes the prompt only
    sampling: Sampling = Sampling()
    stop_tokens: list[int] = []  # each ends the reply, and is its last token
    constraint: Constraint | None = None
    num_logprobs: int | None = None  # alternatives to report with each token
    score_prompt: bool = False  # report the log-probabilities of prompt[1:] too
    pooling: Pooling | None = None  # return an embedding; max_tokens is 0
    cache_prompt: bool = True  # whether cached pages may stand in for the prompt's start
    cache_scope: bytes = b""  # requests share cached pages only within one scope
    pictures: tuple[Picture, ...] = ()  # in order; the prompt ends with text
    types: bytes = b""  # for an encoder, each token's segment; none means that all are 0


class TokenLogprobs(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The model's own log-probabilities, before any bias, mask or sampler."""

    chosen: float
    top_tokens: list[int]  # most likely first
    top_logprobs: list[float]


class Update(msgspec.Struct, omit_defaults=True):
    """News of one request. Lists continue those of earlier updates, also across a replay."""

    tokens: list[int] = []
    logprobs: list[TokenLogprobs] = []  # one per token, if asked for
    prompt_logprobs: list[TokenLogprobs] = []  # all at once, before or with the first token
    embedding: bytes | None = None  # float32, finite, not normalized; see `Pooling`
    # Once, with or before the first token: prompt tokens taken from the cache, and the wait.
    cached_tokens: int | None = None
    queue_seconds: float | None = None
    finish: Literal["stop", "length", "error"] | None = None  # set on the last update only
    error: str | None = None
    blames_grammar: bool = False  # for the error, so the request would fail anywhere
    drafted: int = 0  # tokens verified since the last update
    accepted: int = 0
    imposed: bool = False  # whether that was by chance, for a benchmark
