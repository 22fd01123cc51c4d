"""Message content, which all chat dialects give as a string or as a list of typed parts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import msgspec

from shardline.gateway.text.album import NO_PROJECTOR, Album, Slot
from shardline.gateway.text.errors import RequestError

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PICTURE_TYPES = ("image_url", "input_image", "image")
# Claude Code opens its system prompt with these values. They differ in every request, and would
# keep the prefix cache from ever matching. The prompt may follow on the same line.
_BILLING_HEADER = "x-anthropic-billing-header:"
_BILLING_VALUES = re.compile(
    r"(?: {0,8}[\w-]{1,64}=(?:[^;\n]{0,256};|\S{0,256})){0,32}\s{0,64}", re.ASCII
)


@dataclass(frozen=True)
class Place:
    """Where in a request some content stands."""

    field: str
    is_new: bool = False  # see `first_new`
    album: Album | None = None  # takes its pictures, if the model does


class Link(msgspec.Struct):
    url: str | None = None


class Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None
    image_url: str | Link | None = None

    @property
    def picture(self) -> str | None:
        return self.image_url.url if isinstance(self.image_url, Link) else self.image_url

    def write(self, lines: list[str], place: Place) -> None:
        """Add its text. What cannot be read is refused if it is new, and else becomes a note."""
        field, album = place.field, place.album
        if self.type == "refusal":
            lines.append(self.refusal or "")
        elif self.type == "tool_reference":  # What Claude Code's tool search found.
            lines.append(self.tool_name or "")
        elif self.type in _TEXT_TYPES:
            if self.text is None:
                raise RequestError(field, f"a part of type {self.type!r} needs a text")
            lines.append(self.text)
        elif album and self.type in _PICTURE_TYPES and (url := self.picture) is not None:
            lines.append(album.add(url, field))
        elif not place.is_new:
            kind = self.type[:40].removeprefix("input_").removesuffix("_url")
            reads = "text, and pictures that are sent" if album else "text"
            lines.append(f"[{kind} omitted: this model reads only {reads}]")
        elif album and self.type in _PICTURE_TYPES:
            problem = "needs the picture's data or URL, since this server stores no files"
            raise RequestError(field, f"a part of type {self.type!r} {problem}")
        else:
            cause = "this model takes text and pictures only" if album else NO_PROJECTOR
            raise RequestError(field, f"content of type {self.type!r} is not supported: {cause}")


Content = str | Iterable[Part] | None


def join_text(content: Content, place: Place) -> str:
    """Texts get a line each. As in llama-server, nothing parts a picture from its neighbours."""
    if content is None or isinstance(content, str):
        return content or ""
    lines: list[str] = []
    for part in content:
        part.write(lines, place)
    runs = groupby(lines, lambda line: isinstance(line, Slot))
    return "".join(("" if are_pictures else "\n").join(run) for are_pictures, run in runs)


def first_new(roles: Sequence[str]) -> int:
    """The place of the first message that a person has just written, and so can still change.

    Refusing any other would end a conversation for good, since each later request holds it. That
    includes a message right after a tool's result, where agents put the tool's pictures.
    """
    end = len(roles) - (roles[-1:] == ["assistant"])  # which may be the reply's start
    for place in reversed(range(end)):
        if roles[place] in ("assistant", "tool"):
            return place + 1 if roles[place] == "assistant" else len(roles)
    return 0


def without_billing_header(system: str) -> str:
    """Proxies pass the header on in OpenAI's dialects too."""
    before, header, after = system.partition(_BILLING_HEADER)
    if not header or before[before.rfind("\n") + 1 :].strip():
        return system
    values = _BILLING_VALUES.match(after)
    assert values  # It may be empty.
    after = after[values.end() :]
    return (before if before.strip() else "") + after if after else before.rstrip()
