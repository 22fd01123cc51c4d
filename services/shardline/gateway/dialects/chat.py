"""OpenAI's chat completions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shardline.gateway.dialects.accounting import TokenReport, token_reports
from shardline.gateway.dialects.base import Origin, Reply
from shardline.gateway.dialects.content import Part, join_text
from shardline.gateway.dialects.gaps import encode
from shardline.gateway.dialects.openai import (
    FINISH_REASONS,
    Completion,
    CompletionOptions,
    CompletionReply,
    FinishReason,
)
from shardline.gateway.dialects.options import MESSAGES, TOOLS, Count, CountOrAll, TokenLimit
from shardline.gateway.generation.choice import Block, Choice, Delta
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.logprobs import Logprobs
from shardline.gateway.text.chat import Chat, Message, Tool, ToolCall, ToolChoice
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.parsing.pieces import ReasoningFormat


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class Call(msgspec.Struct, tag="function"):
    function: CalledFunction
    id: str | None = None

    def translate(self) -> ToolCall:
        arguments = self.function.arguments or ""
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def translate(self, field: str) -> Message:
        return Message(
            "tool" if self.role in ("function", "ipython") else self.role,
            join_text(self.content, f"{field}.content"),
            self.reasoning_content or "",
            tuple(call.translate() for call in self.tool_calls or ()),
            self.tool_call_id or "",
            self.name or "",
        )


class Function(msgspec.Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def translate(self) -> Tool:
        return Tool(self.name, self.description or "", self.parameters or {})


class FunctionTool(msgspec.Struct, tag="function"):
    function: Function


class ChatRequest(CompletionOptions, kw_only=True):
    messages: Annotated[list[ChatMessage], MESSAGES]
    max_completion_tokens: TokenLimit | None = None
    tools: Annotated[list[FunctionTool], TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    n_probs: Count | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat | None = None
    thinking_budget_tokens: CountOrAll | None = None

    def chat(self) -> Chat:
        parallel = self.parallel_tool_calls is not False
        if isinstance(self.tool_choice, FunctionTool):
            choice = ToolChoice("required", self.tool_choice.function.name)
        else:
            choice = ToolChoice(self.tool_choice or "auto", parallel=parallel)
        return Chat(
            [message.translate(f"messages[{i}]") for i, message in enumerate(self.messages)],
            [tool.function.translate() for tool in self.tools or ()],
            choice,
            template_variables(self.chat_template_kwargs, self.reasoning_effort),
            self.add_generation_prompt is not False,
        )

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        limits = self.n_predict, self.max_completion_tokens, self.max_tokens
        return replace(
            self.base_job(self.chat(), "messages", *limits, shape=self.shape),
            choices=self.n or 1,
            num_logprobs=(self.top_logprobs or 0) if self.logprobs else self.n_probs or None,
            reasoning_format=self.reasoning_format,
            reasoning_budget=self.thinking_budget_tokens,
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return ChatReply(origin, choices, self)


def template_variables(given: dict[str, Any] | None, effort: str | None) -> dict[str, Any]:
    """A request's variables for the template. The effort "none" turns thinking off."""
    if not isinstance((given or {}).get("enable_thinking", True), bool):
        raise RequestError("chat_template_kwargs.enable_thinking", "must be true or false")
    if effort == "none":
        return {"enable_thinking": False, **(given or {})}
    return ({"reasoning_effort": effort} if effort else {}) | (given or {})


class ChatLogprobs(msgspec.Struct):
    content: list[TokenReport]


class AssistantMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None


class ChatChoice(msgspec.Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunkChoice(msgspec.Struct, omit_defaults=True):
    index: int
    delta: dict[str, Any]
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None = None


@dataclass
class ChatReply(CompletionReply):
    def names(self, streamed: bool) -> tuple[str, str]:
        kind = "chat.completion.chunk" if streamed else "chat.completion"
        return f"chatcmpl-{self.origin.id}", kind

    def whole(self) -> Completion[ChatChoice]:
        return self.frame_whole(self.each_choice(self._whole_choice))

    def chunk(self, delta: Delta) -> bytes:
        index, out = delta.choice.index, b""
        if delta.is_first:
            opening = {"role": "assistant", "content": None}
            out += self.frame_chunk(ChatChunkChoice(index, opening, None), index)
        # A chunk holds one kind of text, since clients read only one field of each.
        logprobs = self._logprobs(delta.tokens, delta.logprobs)
        changes = [_change(block, text) for block, text in delta.texts]
        for change in changes or ([{}] if logprobs else []):
            out += self.frame_chunk(ChatChunkChoice(index, change, None, logprobs), index)
            logprobs = None
        if delta.finish:
            ending = ChatChunkChoice(index, {}, FINISH_REASONS[delta.finish])
            out += self.frame_chunk(ending, index, finished=True)
        return out

    def _whole_choice(self, choice: Choice) -> ChatChoice:
        calls = [Call(CalledFunction(call.name, call.text), call.id) for call in choice.calls]
        content = choice.text("content") or (None if calls else "")
        reasoning = choice.text("reasoning") or None
        message = AssistantMessage("assistant", content, reasoning, calls or None)
        logprobs = self._logprobs(choice.tokens, choice.logprobs)
        return ChatChoice(choice.index, message, logprobs, FINISH_REASONS[choice.finish])

    def _logprobs(self, tokens: Sequence[int], logprobs: Logprobs) -> ChatLogprobs | None:
        if not logprobs:
            return None
        return ChatLogprobs(token_reports(tokens, logprobs, self.origin))


def _change(block: Block, text: str) -> dict[str, Any]:
    if block.kind != "call":
        return {"content" if block.kind == "content" else "reasoning_content": text}
    call: dict[str, Any] = {"index": block.number, "function": {"arguments": text}}
    if not text:
        call |= {"id": block.id, "type": "function"}
        call["function"]["name"] = block.name
    return {"tool_calls": [call]}
