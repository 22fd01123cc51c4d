"""What a client wants generated, whichever dialect it spoke."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardline.gateway.text.chat import Chat
from shardline.gateway.text.grammar import Shape
from shardline.gateway.text.parsing.pieces import ReasoningFormat

RawPrompt = Sequence[str | int]  # text and token ids, in any mix


@dataclass(frozen=True)
class Infill:
    """A gap in a file."""

    prefix: RawPrompt
    suffix: RawPrompt
    begun: str  # follows the prefix, and is never cut
    files: Sequence[tuple[str, str]]  # the names and texts of others, the most relevant last


@dataclass(frozen=True)
class LineLimits:
    """0 is no limit."""

    indent: int  # a later line with less ends the reply
    seconds: float  # from the first token; the next newline then ends the reply


@dataclass(frozen=True)
class Job:
    """None stands for the server's default."""

    prompts: Chat | Infill | list[RawPrompt]
    prompt_field: str  # where the prompts came from, for errors
    choices: int = 1  # per prompt
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    line_limits: LineLimits | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None

    seed: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)  # by the names in `Sampling`
    samplers: Sequence[str] | None = None  # llama-server's names, in the order to apply them
    logit_bias: Sequence[tuple[int | str, float]] = ()  # text stands for each of its tokens
    shape: Shape | None = None

    reasoning_format: ReasoningFormat | None = None
    reasoning_budget: int | None = None

    num_logprobs: int | None = None  # alternatives with each token; None reports nothing
    place_tokens: bool = False  # whether to find out which tokens wrote each block
    score_prompt: bool = False
    embed: bool = False
    wants_one_vector: bool = False  # for each prompt, and so not one for each token
    query: str | None = None  # with `embed`: each prompt is a document, to be scored against this
