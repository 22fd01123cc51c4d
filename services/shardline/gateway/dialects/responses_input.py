"""A conversation in the items of OpenAI's responses route."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec

from shardline.gateway.dialects.content import (
    Part,
    Place,
    first_new,
    join_text,
    without_billing_header,
)
from shardline.gateway.dialects.options import TOOLS
from shardline.gateway.dialects.responses_tools import BUILT_IN, ResponsesTool, Toolbox, flat_name
from shardline.gateway.dialects.tools import arguments_text, custom_arguments
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Message, ToolCall
from shardline.gateway.text.errors import RequestError

_CALLS = ("function_call", "custom_tool_call", *(f"{name}_call" for name in BUILT_IN))
_RESULTS = (*(f"{call}_output" for call in _CALLS), "tool_search_output")
# They change the request, and are no part of the conversation.
_SETTINGS = ("additional_tools", "configuration_update")
# What OpenAI's servers did in an earlier turn. The message after it says what came of that.
_HOSTED = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)
_STORED = ("item_reference", "compaction", "compaction_summary", "context_compaction")


class OutputPart(Part):
    # What one command of a "shell_call" wrote, and how it ended.
    stdout: str | None = None
    stderr: str | None = None
    outcome: dict[str, Any] | None = None

    def write(self, lines: list[str], place: Place) -> None:
        if self.outcome is None:
            super().write(lines, place)
        else:
            lines += filter(None, (self.stdout, self.stderr, arguments_text(self.outcome)))


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None
    summary: Any = None


class InputItem(msgspec.Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    author: str | None = None  # of a message from another of Codex's agents
    # Of a call. Each type keeps its arguments under one of the last four.
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    # Of a result.
    output: str | list[OutputPart] | None = None
    status: str | None = None
    # Of a change to the request.
    tools: Annotated[list[ResponsesTool], TOOLS] | None = None
    reasoning: ReasoningOptions | None = None

    @property
    def added_tools(self) -> list[ResponsesTool]:
        return self.tools or [] if self.type in ("additional_tools", "tool_search_output") else []

    @property
    def speaker(self) -> str:
        if self.type == "message":
            return self.role
        if self.type in _RESULTS:
            return "tool"
        return "assistant" if self.type in ("reasoning", *_CALLS) else "user"

    def translate(self, place: Place) -> Message:
        field, old = place.field, replace(place, is_new=False)
        if self.type == "message":
            text = join_text(self.content, place)
            is_system = self.role in ("system", "developer")
            return Message(self.role, without_billing_header(text) if is_system else text)
        if self.type == "agent_message":
            return Message("user", f"From {self.author}:\n{join_text(self.content, old)}")
        if self.type == "reasoning":
            thought = join_text(self.content or self.summary, Place(field))
            return Message("assistant", reasoning=thought)
        if self.type in _CALLS:
            return Message("assistant", tool_calls=(self._call(),))
        if self.type in _RESULTS:
            return Message("tool", self._result(old), tool_call_id=self.call_id or "")
        if self.type in _STORED:
            problem = (
                "needs stored state, and this server stores nothing; send the items themselves"
            )
            raise RequestError(f"{field}.type", f"{self.type!r} {problem}")
        raise RequestError(f"{field}.type", f"an item of type {self.type!r} is not supported")

    def _call(self) -> ToolCall:
        name = flat_name(self.name or self.type.removesuffix("_call"), self.namespace)
        if self.type == "custom_tool_call":
            return ToolCall(self.call_id or "", name, custom_arguments(self.input or ""))
        arguments = arguments_text(self.arguments or self.action or self.operation)
        return ToolCall(self.call_id or "", name, arguments)

    def _result(self, place: Place) -> str:
        if self.type == "tool_search_output":
            found = Toolbox([(f"{place.field}.tools", self.added_tools)]).names
            return "\n".join(found) or "No tool was found."
        text = join_text(self.output, place)
        if self.type == "apply_patch_call_output":
            return "\n".join(filter(None, (self.status, text)))
        return text


def translate_items(items: list[InputItem], album: Album | None) -> Iterator[Message]:
    """An assistant's thinking, text and calls come as items in a row, and make one message."""
    said = [(i, item) for i, item in enumerate(items) if item.type not in _SETTINGS + _HOSTED]
    new = first_new([item.speaker for _, item in said])
    messages = (
        item.translate(Place(f"input[{i}]", at >= new, album)) for at, (i, item) in enumerate(said)
    )
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        yield from [_joined(run)] if role == "assistant" else run


def _joined(parts: list[Message]) -> Message:
    return Message(
        "assistant",
        "".join(part.content for part in parts),
        "".join(part.reasoning for part in parts),
        tuple(call for part in parts for call in part.tool_calls),
    )
