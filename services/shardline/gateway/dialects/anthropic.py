"""Requests to Anthropic's messages."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from shardline.gateway.dialects.anthropic_reply import MessagesReply
from shardline.gateway.dialects.anthropic_tools import ToolDefinition, ToolUseChoice
from shardline.gateway.dialects.anthropic_turns import Turn, translate_turns
from shardline.gateway.dialects.base import Origin, Reply
from shardline.gateway.dialects.content import Part, Place, join_text, without_billing_header
from shardline.gateway.dialects.openai import ResponseFormat
from shardline.gateway.dialects.options import MESSAGES, TOOLS, Count, CountOrAll, Options, Stops
from shardline.gateway.dialects.thinking import first_budget, template_variables
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.errors import PromptTooLong
from shardline.gateway.generation.job import Job
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat, Message, ToolChoice


class ThinkingOptions(msgspec.Struct):
    type: str
    budget_tokens: Count | None = None


class OutputOptions(msgspec.Struct):
    format: ResponseFormat | None = None
    effort: str | None = None


class MessagesRequest(Options, kw_only=True):
    messages: Annotated[list[Turn], MESSAGES]
    system: str | list[Part] | None = None
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[list[ToolDefinition], TOOLS] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: ThinkingOptions | None = None
    reasoning_budget_tokens: CountOrAll | None = None
    output_config: OutputOptions | None = None
    output_format: ResponseFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def skipped_tools(self) -> list[str]:
        return [tool.type or "" for tool in self.tools or () if tool.is_skipped]

    def chat(self, album: Album | None) -> Chat:
        system = without_billing_header(join_text(self.system, Place("system", True, album)))
        messages = [Message("system", system)] if system else []
        messages += translate_turns(self.messages, album)
        given = enumerate(self.tools or ())
        tools = [tool.translate(f"tools[{i}]") for i, tool in given if not tool.is_skipped]
        effort = self.output_config.effort if self.output_config else None
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        choice = self.tool_choice.translate() if self.tool_choice else ToolChoice()
        return Chat(messages, tools, choice, template_variables(self.chat_template_kwargs, effort))

    def job(self, album: Album | None) -> Job:
        shape = self.output_format.shape("output_format") if self.output_format else None
        if self.output_config and self.output_config.format:
            shape = self.output_config.format.shape("output_config.format")
        job = self.base_job(self.chat(album), "messages", self.max_tokens, shape=shape)
        budget = self.thinking.budget_tokens if self.thinking else None
        return replace(
            job,
            stop=self.stop_sequences or job.stop,
            reasoning_format="auto",
            reasoning_budget=first_budget(self.reasoning_budget_tokens, budget),
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return MessagesReply(origin, choices)

    def overflow(self, error: PromptTooLong) -> PromptTooLong:
        """Claude Code reads both numbers, to see how much it must shed."""
        most = error.context - (self.max_tokens != 0)
        words = f"prompt is too long: {error.num_tokens} tokens > {most} maximum"
        return PromptTooLong(error.field, error.num_tokens, error.context, words)
