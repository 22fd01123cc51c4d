"""Requests to OpenAI's responses route, which keeps no state here."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from shardline.gateway.dialects.base import ErrorDetail, Origin, Reply, StreamedOverflow
from shardline.gateway.dialects.content import without_billing_header
from shardline.gateway.dialects.openai import ResponseFormat, openai_overflow, overflow_words
from shardline.gateway.dialects.options import MESSAGES, NAMES, TOOLS, Count, CountOrAll, Options
from shardline.gateway.dialects.responses_input import InputItem, ReasoningOptions, translate_items
from shardline.gateway.dialects.responses_reply import ResponsesReply
from shardline.gateway.dialects.responses_tools import ResponsesTool, Toolbox, flat_name
from shardline.gateway.dialects.thinking import template_variables
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.errors import PromptTooLong
from shardline.gateway.generation.job import Job
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat, Message, ToolChoice
from shardline.gateway.text.errors import RequestError

# A response repeats these as they came.
_ECHOED = (
    *("instructions", "max_output_tokens", "max_tool_calls", "metadata", "prompt_cache_key"),
    *("safety_identifier", "user"),
)


class NamedTool(msgspec.Struct, omit_defaults=True):
    type: str | None = None
    name: str | None = None
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        """A built-in tool has only its type."""
        return flat_name(self.name or self.type or "", self.namespace)


class ChosenTools(NamedTool, omit_defaults=True):
    """One tool, or with the type "allowed_tools" a list of them."""

    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[NamedTool], TOOLS] | None = None

    def __post_init__(self) -> None:
        self.type = self.type or "function"

    def translate(self, parallel: bool, toolbox: Toolbox) -> ToolChoice:
        if self.type != "allowed_tools":
            names = toolbox.select([self.flat_name]) or [self.flat_name]
            name = None if names[1:] else names[0]
            return ToolChoice("required", name, parallel, tuple(names))
        names = toolbox.select(tool.flat_name for tool in self.tools or ())
        if not names and self.mode != "required":  # It allows only tools that were skipped.
            return ToolChoice("none")
        return ToolChoice(self.mode or "auto", parallel=parallel, allowed=tuple(names))


class TextFormat(ResponseFormat):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    def echo(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        schema = (self.json_schema or self).schema or {}
        named = {"name": self.name or "", "description": self.description, "strict": self.strict}
        return {"type": self.type, "schema": schema, **named}


class TextOptions(msgspec.Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ResponsesRequest(Options, kw_only=True):
    input: str | Annotated[list[InputItem], MESSAGES]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponsesTool], TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    reasoning_budget_tokens: CountOrAll | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    top_logprobs: Count | None = None
    include: Annotated[list[str], NAMES] | None = None

    # Only repeated in the response.
    max_tool_calls: Any = None
    metadata: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None

    # Refused, since they need stored state.
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    background: bool | None = None

    @property
    def skipped_tools(self) -> list[str]:
        return self._toolbox().skipped

    def chat(self, album: Album | None) -> Chat:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise RequestError(name, "this server stores nothing; send the whole conversation")
        system = without_billing_header(self.instructions or "")
        messages = [Message("system", system)] if system else []
        messages += translate_items(self._items, album)
        if not messages:
            raise RequestError("input", "must hold a message")
        toolbox, parallel = self._toolbox(), self.parallel_tool_calls is not False
        if isinstance(self.tool_choice, ChosenTools):
            choice = self.tool_choice.translate(parallel, toolbox)
        else:
            choice = ToolChoice(self.tool_choice or "auto", parallel=parallel)
        variables = template_variables(self.chat_template_kwargs, self._effort())
        return Chat(messages, toolbox.tools(), choice, variables)

    def job(self, album: Album | None) -> Job:
        output = self.text.format if self.text else None
        shape = output.shape("text.format") if output else None
        is_scored = bool(self.top_logprobs) or "message.output_text.logprobs" in (
            self.include or ()
        )
        return replace(
            self.base_job(self.chat(album), "input", self.max_output_tokens, shape=shape),
            reasoning_format="auto",
            reasoning_budget=self.reasoning_budget_tokens,
            num_logprobs=(self.top_logprobs or 0) if is_scored else None,
            place_tokens=is_scored,
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        sampling = choices[0].request.sampling
        echoed = self._echoed() | {"temperature": sampling.temperature, "top_p": sampling.top_p}
        return ResponsesReply(origin, choices, echoed, self._toolbox())

    def overflow(self, error: PromptTooLong) -> PromptTooLong:
        if not self.is_streamed:
            return openai_overflow(error)

        def events(origin: Origin, detail: ErrorDetail) -> bytes:
            return ResponsesReply(origin, [], self._echoed(), Toolbox([])).failure(detail)

        told = StreamedOverflow(error.field, error.num_tokens, error.context, overflow_words(error))
        told.events = events
        return told

    def drop(self, field: str) -> None:
        self.input = [item for item in self._items if item.added_tools]

    @property
    def _items(self) -> list[InputItem]:
        return [InputItem(content=self.input)] if isinstance(self.input, str) else self.input

    def _toolbox(self) -> Toolbox:
        items = enumerate(self._items)
        added = [(f"input[{i}].tools", item.added_tools) for i, item in items if item.tools]
        return Toolbox([("tools", self.tools or []), *added])

    def _effort(self) -> str | None:
        """A "configuration_update" item may have changed it."""
        options = filter(None, (self.reasoning, *(item.reasoning for item in self._items)))
        return [None, *(each.effort for each in options if each.effort)][-1]

    def _echoed(self) -> dict[str, Any]:
        text = self.text or TextOptions()
        return {name: getattr(self, name) for name in _ECHOED} | {
            "tools": [tool.echo() for tool in self.tools or () if not tool.is_skipped],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": (text.format or TextFormat()).echo(), "verbosity": text.verbosity},
            "reasoning": self.reasoning or ReasoningOptions(),
            "top_logprobs": self.top_logprobs or 0,
        }
