"""Message content, which all chat dialects give as a string or as a list of typed parts."""

from collections.abc import Iterable

import msgspec

from shardline.gateway.text.errors import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None


def join_text(content: str | Iterable[Part] | None, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(_text(part, field) for part in content)


def _text(part: Part, field: str) -> str:
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "tool_reference":  # What Claude Code's tool search found.
        return part.tool_name or ""
    if part.type not in _TEXT_TYPES:
        raise RequestError(
            field,
            f"content of type {part.type!r} is not supported: "
            "this server takes text, and no image, audio or file input",
        )
    if part.text is None:
        raise RequestError(field, f"a part of type {part.type!r} needs a text")
    return part.text
