"""A conversation in Anthropic's content blocks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

import msgspec

from shardline.gateway.dialects.content import (
    Part,
    Place,
    first_new,
    join_text,
    without_billing_header,
)
from shardline.gateway.dialects.tools import arguments_text
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Message, ToolCall

_THOUGHTS = ("thinking", "redacted_thinking")


class Source(msgspec.Struct):
    type: str = ""
    data: str | None = None
    url: str | None = None
    content: "str | list[InputBlock] | None" = None


class InputBlock(Part):
    thinking: str | None = None
    # Of a call.
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    # Of a result, a document, and the things that Anthropic's own tools find.
    tool_use_id: str | None = None
    content: "str | list[InputBlock] | InputBlock | None" = None
    source: str | Source | None = None
    title: str | None = None
    url: str | None = None
    context: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    error_code: str | None = None
    tool_references: list[Part] | None = None

    @property
    def is_call(self) -> bool:
        """Also one that Anthropic or an MCP server ran, such as a "server_tool_use"."""
        return self.type.endswith("tool_use")

    @property
    def is_result(self) -> bool:
        return self.type.endswith("tool_result")

    @property
    def picture(self) -> str | None:
        if not isinstance(source := self.source, Source):
            return super().picture
        return source.url if source.data is None else source.data

    def write(self, lines: list[str], place: Place) -> None:
        """Any block with text in it is read, since each of Anthropic's tools brings new types."""
        content = self.tool_references if self.content is None else self.content
        source, output = self.source, (self.stdout, self.stderr, self.error_code)
        if isinstance(source, Source):
            content = source.data if source.type == "text" else source.content
            texts, has_text = [self.title, self.context], content is not None
        else:
            texts = [self.title, source, self.url, *output]
            has_text = self.is_result or any(each is not None for each in (content, *texts))
        if not has_text:  # It is plain text, or a picture, a PDF or a stored file.
            super().write(lines, place)
            return
        lines += filter(None, (*texts, self.text, content if isinstance(content, str) else None))
        if not isinstance(content, str):
            for part in [content] if isinstance(content, Part) else content or ():
                part.write(lines, place)


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]

    @property
    def blocks(self) -> list[InputBlock]:
        return [InputBlock(text=self.content)] if isinstance(self.content, str) else self.content

    def translate(self, place: Place) -> Iterator[Message]:
        """Each result becomes a message of its own. In a user's turn, they come first."""
        blocks = self.blocks
        if self.role != "assistant":
            blocks = sorted(blocks, key=lambda block: not block.is_result)
        for is_result, group in groupby(blocks or [InputBlock(text="")], lambda b: b.is_result):
            if is_result:
                yield from (_result(block, place) for block in group)
                continue
            message = self._message(list(group), place)
            if message.content or message.tool_calls or not blocks or not blocks[0].is_result:
                yield message

    def _message(self, blocks: list[InputBlock], place: Place) -> Message:
        said = (block for block in blocks if not block.is_call and block.type not in _THOUGHTS)
        # LangChain's streamed messages start with an empty text, which must add no newline.
        text = join_text((block for block in said if block.text != ""), place)
        calls = tuple(
            ToolCall(block.id or "", block.name or "", arguments_text(block.input or {}))
            for block in blocks
            if block.is_call
        )
        text = without_billing_header(text) if self.role == "system" else text
        return Message(self.role, text, "".join(block.thinking or "" for block in blocks), calls)


def translate_turns(turns: list[Turn], album: Album | None) -> Iterator[Message]:
    new = first_new(list(map(_speaker, turns)))
    for i, turn in enumerate(turns):
        is_new = i >= new and turn.role != "assistant"
        yield from turn.translate(Place(f"messages[{i}].content", is_new, album))


def _speaker(turn: Turn) -> str:
    has_results = turn.role != "assistant" and any(block.is_result for block in turn.blocks)
    return "tool" if has_results else turn.role


def _result(block: InputBlock, place: Place) -> Message:
    text = join_text([block], replace(place, is_new=False))
    return Message("tool", text, tool_call_id=block.tool_use_id or "")
