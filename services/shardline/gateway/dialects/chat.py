"""Requests to OpenAI's chat completions."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from shardline.gateway.dialects.base import Origin, Reply
from shardline.gateway.dialects.chat_reply import CalledCustom, CalledFunction, ChatReply
from shardline.gateway.dialects.content import (
    Part,
    Place,
    first_new,
    join_text,
    without_billing_header,
)
from shardline.gateway.dialects.openai import CompletionOptions
from shardline.gateway.dialects.options import MESSAGES, TOOLS, Count, CountOrAll, TokenLimit
from shardline.gateway.dialects.thinking import first_budget, template_variables
from shardline.gateway.dialects.tools import (
    InputFormat,
    arguments_text,
    custom_arguments,
    custom_tool,
)
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.job import Job
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat, Message, Tool, ToolCall, ToolChoice
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.parsing.pieces import ReasoningFormat

Name = Annotated[str, Meta(min_length=1)]


class Call(msgspec.Struct):
    type: Literal["function", "custom"] = "function"
    function: CalledFunction | None = None
    custom: CalledCustom | None = None
    id: str | None = None

    def translate(self, field: str) -> ToolCall:
        if function := self.function:
            return ToolCall(self.id or "", function.name, arguments_text(function.arguments))
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, custom_arguments(self.custom.input))
        raise RequestError(f"{field}.{self.type}", "is required")


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's and OpenRouter's name for it, where it is a string
    tool_calls: list[Call] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def speaker(self) -> str:
        return "tool" if self.role in ("function", "ipython") else self.role

    def translate(self, field: str, is_new: bool, album: Album | None) -> Message:
        text = join_text(self.content, Place(f"{field}.content", is_new, album))
        calls = self.tool_calls or ([Call(function=f)] if (f := self.function_call) else [])
        return Message(
            self.speaker,
            without_billing_header(text) if self.role in ("system", "developer") else text,
            self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else ""),
            tuple(call.translate(f"{field}.tool_calls[{i}]") for i, call in enumerate(calls)),
            self.tool_call_id or "",
            self.name or "",
        )


class Function(msgspec.Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Custom(msgspec.Struct):
    name: Name
    description: str | None = None
    format: InputFormat | None = None


class ChatTool(msgspec.Struct):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def translate(self, field: str) -> Tool:
        if function := self.function:
            return Tool(function.name, function.description or "", function.parameters or {})
        if custom := self.custom:
            return custom_tool(custom.name, custom.description or "", custom.format)
        raise RequestError(f"{field}.{self.type}", "is required")


class AllowedTools(msgspec.Struct):
    tools: Annotated[list[ChatTool], TOOLS]
    mode: Literal["auto", "required"] = "auto"


class ChosenTools(msgspec.Struct):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Function | None = None
    custom: Custom | None = None
    allowed_tools: AllowedTools | None = None

    def translate(self, parallel: bool) -> ToolChoice:
        if allowed := self.allowed_tools:
            field = "tool_choice.allowed_tools.tools"
            names = (tool.translate(f"{field}[{i}]").name for i, tool in enumerate(allowed.tools))
            return ToolChoice(allowed.mode, parallel=parallel, allowed=tuple(names))
        if named := self.function or self.custom:
            return ToolChoice("required", named.name)
        raise RequestError(f"tool_choice.{self.type}", "is required")


class ChatRequest(CompletionOptions, kw_only=True):
    messages: Annotated[list[ChatMessage], MESSAGES]
    max_completion_tokens: TokenLimit | None = None
    tools: Annotated[list[ChatTool], TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    # The older spelling of `tools` and `tool_choice`.
    functions: Annotated[list[Function], TOOLS] | None = None
    function_call: Literal["auto", "none"] | Function | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    n_probs: Count | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    # Clients send this with `add_generation_prompt: false`, which alone would close the message.
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat | None = None
    reasoning_budget_tokens: CountOrAll | None = None
    thinking_budget_tokens: CountOrAll | None = None

    def chat(self, album: Album | None) -> Chat:
        new = first_new([message.speaker for message in self.messages])
        numbered = enumerate(self.messages)
        return Chat(
            [each.translate(f"messages[{i}]", i >= new, album) for i, each in numbered],
            self._tools(),
            self._choice(),
            template_variables(self.chat_template_kwargs, self.reasoning_effort),
            self.add_generation_prompt is not False or self._continues,
        )

    def job(self, album: Album | None) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        limits = self.n_predict, self.max_completion_tokens, self.max_tokens
        budget = first_budget(self.reasoning_budget_tokens, self.thinking_budget_tokens)
        return replace(
            self.base_job(self.chat(album), "messages", *limits, shape=self.shape),
            choices=self.n or 1,
            num_logprobs=(self.top_logprobs or 0) if self.logprobs else self.n_probs or None,
            reasoning_format=self.reasoning_format,
            reasoning_budget=budget,
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        custom = {tool.custom.name for tool in self.tools or () if tool.custom}
        return ChatReply(origin, choices, self, custom, self._is_legacy)

    @property
    def _continues(self) -> bool:
        last = self.messages[-1]
        is_open = last.role == "assistant" and not (last.tool_calls or last.function_call)
        return bool(self.continue_final_message) and is_open

    @property
    def _is_legacy(self) -> bool:
        return bool(self.functions) and not self.tools

    def _tools(self) -> list[Tool]:
        """Some clients send the same tools in both spellings."""
        tools = [tool.translate(f"tools[{i}]") for i, tool in enumerate(self.tools or ())]
        names = {tool.name for tool in tools}
        older = (ChatTool(function=each) for each in self.functions or () if each.name not in names)
        return tools + [tool.translate("functions") for tool in older]

    def _choice(self) -> ToolChoice:
        parallel = self.parallel_tool_calls is not False and not self._is_legacy
        choice = self.tool_choice or self.function_call or "auto"
        if isinstance(choice, ChosenTools):
            return choice.translate(parallel)
        if isinstance(choice, Function):
            return ToolChoice("required", choice.name, parallel)
        return ToolChoice(choice, parallel=parallel)
