"""Requests to OpenAI's responses route, which keeps no state here."""

from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec

from shardline.gateway.dialects.base import Origin, Reply
from shardline.gateway.dialects.chat import template_variables
from shardline.gateway.dialects.content import Part, join_text
from shardline.gateway.dialects.openai import ResponseFormat
from shardline.gateway.dialects.options import MESSAGES, TOOLS, Count, Options
from shardline.gateway.dialects.responses_reply import ResponsesReply
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.job import Job
from shardline.gateway.text.chat import Chat, Message, Tool, ToolCall, ToolChoice
from shardline.gateway.text.errors import RequestError


class InputItem(msgspec.Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None

    def translate(self, field: str) -> Message:
        match self.type:
            case "message":
                return Message(self.role, join_text(self.content, field))
            case "reasoning":
                return Message(
                    "assistant", reasoning=join_text(self.content or self.summary, field)
                )
            case "function_call":
                call = ToolCall(self.call_id or "", self.name or "", self.arguments or "")
                return Message("assistant", tool_calls=(call,))
            case "function_call_output":
                return Message(
                    "tool", join_text(self.output, field), tool_call_id=self.call_id or ""
                )


class ResponsesTool(msgspec.Struct):
    """Tools of other types than "function" are those that OpenAI runs itself, and are skipped."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class NamedFunction(msgspec.Struct, tag="function"):
    name: str


class TextOptions(msgspec.Struct):
    format: ResponseFormat | None = None


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class ResponsesRequest(Options, kw_only=True):
    input: str | Annotated[list[InputItem], MESSAGES]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponsesTool], TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # Refused, since they need stored state.
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    background: bool | None = None

    def job(self) -> Job:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise RequestError(name, "this server stores nothing; send the whole conversation")
        output = self.text.format if self.text else None
        shape = output.shape("text.format") if output else None
        job = self.base_job(self._chat(), "input", self.max_output_tokens, shape=shape)
        return replace(job, reasoning_format="auto")

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        echoed = {
            "instructions": self.instructions,
            "tools": self._functions(),
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        return ResponsesReply(origin, choices, echoed)

    def _functions(self) -> list[ResponsesTool]:
        return [tool for tool in self.tools or () if tool.type == "function"]

    def _chat(self) -> Chat:
        tools = [Tool(t.name, t.description or "", t.parameters or {}) for t in self._functions()]
        if not all(tool.name for tool in tools):
            raise RequestError("tools", "a function needs a name")
        if isinstance(self.tool_choice, NamedFunction):
            choice = ToolChoice("required", self.tool_choice.name)
        else:
            parallel = self.parallel_tool_calls is not False
            choice = ToolChoice(self.tool_choice or "auto", parallel=parallel)
        effort = self.reasoning.effort if self.reasoning else None
        variables = template_variables(self.chat_template_kwargs, effort)
        return Chat(self._messages(), tools, choice, variables)

    def _messages(self) -> list[Message]:
        """An assistant's thinking, text and calls come as items in a row, and make one message."""
        items = [InputItem(content=self.input)] if isinstance(self.input, str) else self.input
        messages = [Message("system", self.instructions)] if self.instructions else []
        translated = (item.translate(f"input[{i}]") for i, item in enumerate(items))
        for role, group in groupby(translated, lambda message: message.role):
            run = list(group)
            messages += [_joined(run)] if role == "assistant" else run
        return messages


def _joined(parts: list[Message]) -> Message:
    return Message(
        "assistant",
        "".join(part.content for part in parts),
        "".join(part.reasoning for part in parts),
        tuple(call for part in parts for call in part.tool_calls),
    )
