"""JSON whose long lists are left out at first, and written bit by bit as the client reads."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

import msgspec

T = TypeVar("T")

encode = msgspec.json.Encoder().encode

_EDGE = b"\0"  # on both sides of a gap's number; JSON holds no such byte
_AT_ONCE = 1024  # the weight that takes about a millisecond to write


class Gaps:
    def __init__(self) -> None:
        self._lists: dict[int, tuple[Iterator[Any], int]] = {}  # with the items to write at once
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._lists)

    def later(self, items: Iterable[T], count: int, weight: int) -> list[T]:
        """The list, or a gap to encode in its place. It holds about `weight` numbers."""
        if weight <= _AT_ONCE:
            return list(items)
        number = next(self._numbers)
        self._lists[number] = iter(items), max(1, _AT_ONCE * count // weight)
        return cast(list[T], msgspec.Raw(b"%b%d%b" % (_EDGE, number, _EDGE)))

    def fill(self, encoded: bytes) -> Iterator[bytes]:
        """The parts of the complete text. Afterwards, no gap is left."""
        yield from self._fill(encoded)
        self._lists.clear()

    def _fill(self, encoded: bytes) -> Iterator[bytes]:
        first, *rest = encoded.split(_EDGE)
        yield first
        for number, following in zip(rest[::2], rest[1::2], strict=True):
            items, at_once = self._lists.pop(int(number))
            separator = b""
            yield b"["
            while batch := list(itertools.islice(items, at_once)):
                yield from self._fill(separator + encode(batch)[1:-1])
                separator = b","
            yield b"]" + following
