"""Content as a list of parts, for templates that lay out pictures or that take no string."""

from collections.abc import Callable
from dataclasses import dataclass

from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Message

_PICTURE = {"type": "image"}
_BEFORE, _AFTER = "Words0", "Words1"


@dataclass(frozen=True)
class Parts:
    picture: str  # what the template writes for one
    takes_strings: bool

    @classmethod
    def taken_by(cls, attempt: Callable[[object], str]) -> "Parts | None":
        """`attempt` renders a user's message with that content."""
        shown = attempt([_text(_BEFORE)])
        if _BEFORE not in shown or repr(_BEFORE) in shown:  # Some print any value.
            return None
        text = attempt([_text(_BEFORE), _PICTURE, _text(_AFTER)])
        return cls(text.partition(_BEFORE)[2].rpartition(_AFTER)[0], _BEFORE in attempt(_BEFORE))

    def content(self, message: Message, album: Album | None) -> str | list[dict[str, str]]:
        """A picture is a part for the template to see, and then its slot."""
        items = album.split(message.content) if album else [message.content]
        if self.takes_strings and not (self.picture and items[1:] and message.role == "user"):
            return message.content
        parts: list[dict[str, str]] = []
        for item in items:
            if album and isinstance(item, int):
                parts += _PICTURE, _text(album.slot(item))
            elif item:
                parts.append(_text(str(item)))
        return parts or [_text("")]

    def with_bare_slots(self, prompt: str, album: Album) -> str:
        *items, last = album.split(prompt)
        return "".join(
            album.slot(item) if isinstance(item, int) else item.removesuffix(self.picture)
            for item in items
        ) + str(last)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
