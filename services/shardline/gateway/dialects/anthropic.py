"""Anthropic's messages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec

from shardline.gateway.dialects.base import ErrorDetail, Origin, Reply, named_event
from shardline.gateway.dialects.chat import template_variables
from shardline.gateway.dialects.content import Part, join_text
from shardline.gateway.dialects.gaps import encode
from shardline.gateway.dialects.openai import ResponseFormat
from shardline.gateway.dialects.options import MESSAGES, TOOLS, Count, Options, Stops
from shardline.gateway.generation.choice import Block, Choice, Delta, Finish
from shardline.gateway.generation.job import Job
from shardline.gateway.text.chat import Chat, Message, Tool, ToolCall, ToolChoice
from shardline.gateway.text.errors import RequestError

StopReason = Literal["end_turn", "stop_sequence", "max_tokens", "tool_use"]
_STOP_REASONS: dict[Finish | None, StopReason] = {
    "end": "end_turn",
    "word": "stop_sequence",
    "length": "max_tokens",
    "calls": "tool_use",
}
# Claude Code opens its system prompt with this line. It differs in every request, and would
# keep the prefix cache from ever matching.
_BILLING_HEADER = "x-anthropic-billing-header:"
_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")


class InputBlock(Part):
    thinking: str | None = None
    # Of a "tool_use".
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    # Of a "tool_result".
    tool_use_id: str | None = None
    content: str | list[Part] | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]

    def translate(self, field: str) -> Iterator[Message]:
        """Each tool result becomes a message of its own, ahead of the rest."""
        blocks = [InputBlock(text=self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            output = join_text(result.content, field)
            yield Message("tool", output, tool_call_id=result.tool_use_id or "")
        text = join_text((block for block in blocks if block.type not in _NOT_TEXT), field)
        calls = tuple(
            ToolCall(block.id or "", block.name or "", encode(block.input or {}).decode())
            for block in blocks
            if block.type == "tool_use"
        )
        if text or calls or not results:
            yield Message(self.role, text, "".join(b.thinking or "" for b in blocks), calls)


class ToolDefinition(msgspec.Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # absent from the tools that Anthropic runs itself


class ToolUseChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def translate(self) -> ToolChoice:
        if self.type == "tool" and not self.name:
            raise RequestError("tool_choice.name", "is required")
        mode = self.type if self.type == "auto" or self.type == "none" else "required"
        name = self.name if self.type == "tool" else None
        return ToolChoice(mode, name, not self.disable_parallel_tool_use)


class ThinkingOptions(msgspec.Struct):
    type: str
    budget_tokens: Count | None = None


class OutputOptions(msgspec.Struct):
    format: ResponseFormat | None = None


class MessagesRequest(Options, kw_only=True):
    messages: Annotated[list[Turn], MESSAGES]
    system: str | list[Part] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[ToolDefinition], TOOLS] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> Chat:
        parts = [Part(text=self.system)] if isinstance(self.system, str) else self.system or []
        system = join_text((p for p in parts if not _is_billing_header(p)), "system")
        messages = [Message("system", system)] if system else []
        for i, turn in enumerate(self.messages):
            messages += turn.translate(f"messages[{i}].content")
        tools = [
            Tool(tool.name, tool.description or "", tool.input_schema)
            for tool in self.tools or ()
            if tool.input_schema is not None
        ]
        disabled = self.thinking is not None and self.thinking.type == "disabled"
        variables = template_variables(self.chat_template_kwargs, "none" if disabled else None)
        choice = self.tool_choice.translate() if self.tool_choice else ToolChoice()
        return Chat(messages, tools, choice, variables)

    def job(self) -> Job:
        output = self.output_config.format if self.output_config else None
        shape = output.shape("output_config.format") if output else None
        job = self.base_job(self.chat(), "messages", self.max_tokens, shape=shape)
        return replace(
            job,
            stop=self.stop_sequences or job.stop,
            reasoning_format="auto",
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return MessagesReply(origin, choices)


def _is_billing_header(part: Part) -> bool:
    text = (part.text or "").strip()
    return text.startswith(_BILLING_HEADER) and "\n" not in text


class TextBlock(msgspec.Struct, tag="text"):
    text: str


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str
    signature: str = ""


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(msgspec.Struct):
    input_tokens: int  # without those from the cache
    cache_read_input_tokens: int
    output_tokens: int


class MessageResult(msgspec.Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(msgspec.Struct):
    input_tokens: int


@dataclass
class MessagesReply(Reply):
    _open: Block | None = None
    _index: int = -1  # of the open block

    def whole(self) -> MessageResult:
        [choice] = self.choices
        message = self._empty_message(len(choice.tokens))
        message.content = [_block(block, block.text) for block in choice.blocks]
        message.stop_reason, message.stop_sequence = _STOP_REASONS[choice.finish], choice.stop_word
        return message

    def chunk(self, delta: Delta) -> bytes:
        out = (
            named_event("message_start", message=self._empty_message(0)) if delta.is_first else b""
        )
        for block, text in delta.texts:
            if block is not self._open:
                out += self._close_block()
                self._open, self._index = block, self._index + 1
                start = _block(block, "")
                out += named_event("content_block_start", index=self._index, content_block=start)
            if text:
                change = _change(block, text)
                out += named_event("content_block_delta", index=self._index, delta=change)
        return out

    def closing(self) -> bytes:
        [choice] = self.choices
        ending = {"stop_reason": _STOP_REASONS[choice.finish], "stop_sequence": choice.stop_word}
        return (
            self._close_block()
            + named_event("message_delta", delta=ending, usage=self._usage(len(choice.tokens)))
            + named_event("message_stop")
        )

    def failure(self, detail: ErrorDetail) -> bytes:
        return named_event("error", error=detail)

    def _close_block(self) -> bytes:
        return named_event("content_block_stop", index=self._index) if self._open else b""

    def _empty_message(self, output_tokens: int) -> MessageResult:
        origin, usage = self.origin, self._usage(output_tokens)
        return MessageResult(f"msg_{origin.id}", "assistant", origin.model, [], None, None, usage)

    def _usage(self, output_tokens: int) -> MessageUsage:
        [choice] = self.choices
        computed = len(choice.request.prompt) - choice.cached_tokens
        return MessageUsage(computed, choice.cached_tokens, output_tokens)


def _block(block: Block, text: str) -> TextBlock | ThinkingBlock | ToolUseBlock:
    if block.kind != "call":
        return TextBlock(text) if block.kind == "content" else ThinkingBlock(text)
    try:
        arguments = msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError):  # The call has just begun, or was cut short.
        arguments = {}
    return ToolUseBlock(block.id, block.name, arguments)


def _change(block: Block, text: str) -> dict[str, str]:
    match block.kind:
        case "content":
            return {"type": "text_delta", "text": text}
        case "reasoning":
            return {"type": "thinking_delta", "thinking": text}
        case "call":
            return {"type": "input_json_delta", "partial_json": text}
