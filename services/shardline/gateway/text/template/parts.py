"""Content as a list of parts, for templates that show nothing of a string, as SmolVLM's."""

from collections.abc import Callable
from dataclasses import dataclass

from shardline.gateway.text.album import Album

_PICTURE = {"type": "image"}
_BEFORE, _AFTER = "Words0", "Words1"


@dataclass(frozen=True)
class Parts:
    picture: str  # what the template writes for one

    @classmethod
    def wanted_by(cls, attempt: Callable[[object], str]) -> "Parts | None":
        """`attempt` renders a user's message with that content."""
        if _BEFORE in attempt(_BEFORE) or _BEFORE not in attempt([_text(_BEFORE)]):
            return None
        text = attempt([_text(_BEFORE), _PICTURE, _text(_AFTER)])
        return cls(text.partition(_BEFORE)[2].rpartition(_AFTER)[0])

    def of(self, content: str, album: Album | None) -> list[dict[str, str]]:
        """A picture is a part for the template to see, and then its slot."""
        parts: list[dict[str, str]] = []
        for item in album.split(content) if album else [content]:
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
