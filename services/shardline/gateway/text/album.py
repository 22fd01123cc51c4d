"""The pictures of one request. In its texts, a slot stands for each of them."""

import re
import secrets
from dataclasses import dataclass

from shardline.gateway.text.errors import RequestError

NO_PROJECTOR = (
    "this model takes text, and no image, audio or file input; "
    "for pictures, start the server with the model's projector (--mmproj)"
)


class Slot(str):
    """The text that stands for one picture."""


@dataclass(frozen=True)
class Source:
    url: str  # or bare base64
    field: str  # for errors


class Album:
    """A slot holds a secret that no reply shows, so no text of a client's can pass for one."""

    def __init__(self, max_count: int, marker: str) -> None:
        self.sources: list[Source] = []
        self.marker = marker  # what clients write for a picture in a raw prompt
        self._max_count = max_count
        self._opening = f"<picture-{secrets.token_hex(16)}-"

    def add(self, url: str, field: str) -> Slot:
        if len(self.sources) == self._max_count:
            problem = f"the request passes the limit of {self._max_count} pictures"
            raise RequestError(field, f"{problem} (--image-max-count)")
        self.sources.append(Source(url, field))
        return self.slot(len(self.sources) - 1)

    def split(self, text: str) -> list[str | int]:
        """Texts, which may be empty, and between them the numbers of pictures."""
        first, *rest = text.split(self._opening)
        items: list[str | int] = [first]
        for piece in rest:
            number, _, following = piece.partition(">")
            if not re.fullmatch(r"\d{1,9}", number) or int(number) >= len(self.sources):
                raise RequestError("messages", "the chat template cut through a picture")
            items += int(number), following
        return items

    def slot(self, number: int) -> Slot:
        return Slot(f"{self._opening}{number}>")

    def marked(self, text: str) -> str:
        """For clients to see."""
        return self.marker.join(map(str, self.split(text)[::2]))
