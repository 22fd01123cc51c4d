"""What a reply is made of, once its markup is parsed."""

from typing import Literal, NamedTuple

# A "call" piece holds a tool's name, and the "arguments" pieces after it add up to a JSON object.
Kind = Literal["content", "reasoning", "call", "arguments"]
# "none" leaves thinking in the content with its tags, and "deepseek-legacy" has it in both.
ReasoningFormat = Literal["auto", "none", "deepseek", "deepseek-legacy"]


class Piece(NamedTuple):
    kind: Kind
    text: str


class Pieces:
    """Collects a parser's output, with runs of one kind joined."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []

    def add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if self._pieces and self._pieces[-1].kind == kind != "call":
            text = self._pieces.pop().text + text
        self._pieces.append(Piece(kind, text))

    def content(self, text: str) -> None:
        self.add("content", text)

    def arguments(self, text: str) -> None:
        self.add("arguments", text)

    def take(self) -> list[Piece]:
        taken, self._pieces = self._pieces, []
        return taken
