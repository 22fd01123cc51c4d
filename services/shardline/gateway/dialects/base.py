"""What the HTTP layer needs of a dialect, and the parts that all dialects' replies share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from shardline.gateway.dialects.gaps import Gaps, encode
from shardline.gateway.generation.choice import Choice, Delta
from shardline.gateway.generation.errors import PromptTooLong
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.uses import Uses
from shardline.gateway.text.album import Album
from shardline.gateway.text.tokenizer import Tokenizer

T = TypeVar("T")


class ErrorDetail(msgspec.Struct, omit_defaults=True):
    code: int
    message: str
    type: str
    param: str | None = None  # the field at fault
    n_prompt_tokens: int | None = None
    n_ctx: int | None = None


class Error(msgspec.Struct, tag="error"):
    """llama-server's shape, which OpenAI's and Anthropic's clients both read."""

    error: ErrorDetail


@dataclass(frozen=True)
class Origin:
    """What a reply needs to know besides its request and its choices."""

    id: str
    model: str
    tokenizer: Tokenizer
    uses: Uses
    created: int = field(default_factory=lambda: int(time.time()))
    gaps: Gaps = field(default_factory=Gaps)


@dataclass
class Reply(ABC):
    """Writes one reply: at once when its choices are finished, or as server-sent events."""

    origin: Origin
    choices: list[Choice]

    @abstractmethod
    def whole(self) -> object: ...

    def chunk(self, delta: Delta) -> bytes:
        raise NotImplementedError

    def ping(self) -> bytes:
        """What keeps a silent stream alive."""
        return b":\n\n"

    def closing(self) -> bytes:
        return b""

    def failure(self, detail: ErrorDetail) -> bytes:
        return event({"error": detail})

    def each_choice(self, describe: Callable[[Choice], T]) -> list[T]:
        choices = self.choices
        if len(choices) == 1:
            return [describe(choices[0])]
        weight = sum(choice.weight for choice in choices)
        return self.origin.gaps.later(map(describe, choices), len(choices), weight)


class Body(msgspec.Struct, kw_only=True):
    """A request that makes a job. Unknown fields are ignored, and null is a field's default."""

    model: str | None = None

    @property
    def is_streamed(self) -> bool:
        return False

    @property
    def skipped_tools(self) -> list[str]:
        """The types of the tools that the API's own servers would run."""
        return []

    def job(self, album: Album | None) -> Job:
        """Its pictures go into `album`, which a model without a projector lacks."""
        raise NotImplementedError

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        raise NotImplementedError

    def overflow(self, error: PromptTooLong) -> PromptTooLong:
        """The error in the words by which this API's agents know to compact a conversation."""
        return error

    def drop(self, field: str) -> None:
        """Free what no reply needs of the conversation in this field."""
        setattr(self, field, [])


class StreamedOverflow(PromptTooLong):
    """One that can also be told as a stream's events, for the clients that look only there."""

    events: Callable[[Origin, ErrorDetail], bytes]


def event(data: object) -> bytes:
    return b"data: %b\n\n" % encode(data)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))
