"""What OpenAI's two completion routes share: their extra fields and the frame of their replies."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import msgspec

from shardline.gateway.dialects.accounting import Timings, Usage
from shardline.gateway.dialects.base import Reply, event
from shardline.gateway.dialects.options import Choices, Options, TokenLimit
from shardline.gateway.generation.choice import Finish
from shardline.gateway.generation.errors import PromptTooLong
from shardline.gateway.text.grammar import Shape, json_shape

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]
FINISH_REASONS: dict[Finish | None, FinishReason | None] = {
    None: None,
    "end": "stop",
    "word": "stop",
    "length": "length",
    "calls": "tool_calls",
}

OVERFLOW_CODE = "context_length_exceeded"

ChoiceT = TypeVar("ChoiceT")


def overflow_words(error: PromptTooLong) -> str:
    """The code stands in the message, since an error's `code` is its status."""
    return f"{OVERFLOW_CODE}: This model's maximum context length is {error.context} tokens"


def openai_overflow(error: PromptTooLong) -> PromptTooLong:
    words = overflow_words(error)
    return PromptTooLong(error.field, error.num_tokens, error.context, words, error.item)


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(NamedSchema):
    """The schema may stand here, or within `json_schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def shape(self, field: str) -> Shape | None:
        return None if self.type == "text" else json_shape(field, (self.json_schema or self).schema)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class CompletionOptions(Options, kw_only=True):
    max_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    n: Choices | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    timings_per_token: bool | None = None

    @property
    def shape(self) -> Shape | None:
        return self.response_format.shape("response_format") if self.response_format else None

    def overflow(self, error: PromptTooLong) -> PromptTooLong:
        return openai_overflow(error)


class Completion(msgspec.Struct, Generic[ChoiceT], omit_defaults=True):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[ChoiceT]
    usage: Usage | None = None
    timings: Timings | None = None


@dataclass
class CompletionReply(Reply):
    options: CompletionOptions

    def __post_init__(self) -> None:
        self._unfinished = len(self.choices)

    @abstractmethod
    def names(self, streamed: bool) -> tuple[str, str]:
        """The reply's id, and the name of its kind of object."""

    def frame_whole(self, choices: list[ChoiceT]) -> Completion[ChoiceT]:
        return self._frame(False, choices, self._usage(), Timings.of(self.choices[0]))

    def frame_chunk(self, choice: object, index: int, finished: bool = False) -> bytes:
        """As in llama-server, the last chunk of a stream has the timings."""
        self._unfinished -= finished
        is_last = not self._unfinished and not self._includes_usage
        timed = is_last or self.options.timings_per_token
        timings = Timings.of(self.choices[index]) if timed else None
        return event(self._frame(True, [choice], None, timings))

    def closing(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._includes_usage:
            return done
        return event(self._frame(True, [], self._usage(), Timings.of(self.choices[0]))) + done

    @property
    def _includes_usage(self) -> bool:
        return bool(self.options.stream_options and self.options.stream_options.include_usage)

    def _usage(self) -> Usage:
        return Usage.of(self.choices, self.options.n or 1)

    def _frame(
        self, streamed: bool, choices: list[ChoiceT], usage: Usage | None, timings: Timings | None
    ) -> Completion[ChoiceT]:
        origin = self.origin
        return Completion(
            *self.names(streamed), origin.created, origin.model, choices, usage, timings
        )
