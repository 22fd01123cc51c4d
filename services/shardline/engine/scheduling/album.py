"""The pictures of one sequence: where their rows lie, and how far they let its chunks go."""

from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardline.engine.request import Request
from shardline.kernels.batch import PAGE_TOKENS, PLACE, Records


class Held(NamedTuple):
    """A picture's rows on the first stage."""

    id: int
    rows: int


class Album:
    """Positions are those in the cache. `ready` has the pictures that are encoded, by name."""

    def __init__(self, request: Request, whole: bool, ready: Mapping[Hashable, Held]) -> None:
        self.pictures = pictures = request.pictures
        self._whole, self._ready = whole, ready
        # Rows are shared just as pages are.
        scope = request.cache_scope if request.cache_prompt else object()
        self.names: list[Hashable] = [(scope, each.digest) for each in pictures]
        self.rows = sum(each.rows for each in pictures)
        self._stops = [each.stop for each in pictures]
        # For rope, a picture is as long as its longer side. These are the sums before each.
        self._shifts = list(accumulate((max(p.grid) - p.rows for p in pictures), initial=0))
        self._text = array("i")
        for start, picture in zip([0, *self._stops], pictures, strict=False):
            self._text.extend(request.prompt[start : picture.start])

    def ahead(self, position: int) -> range:
        """The pictures that have rows from there on."""
        return range(bisect_right(self._stops, position), len(self._stops))

    def past(self, position: int) -> int:
        """The end of the picture that this position would cut, or else the position."""
        following = self.ahead(position)
        if following and (picture := self.pictures[following.start]).start < position:
            return picture.stop
        return position

    def begins_in_tail(self, position: int) -> bool:
        """Whether a picture begins before it in its page, so that no page's key tells which."""
        page = position - position % PAGE_TOKENS
        return any(page <= each.start < position for each in self.pictures)

    def chunk(self, start: int, count: int, room: int) -> int:
        """The rows of a chunk that should have `count`, and cannot have more than `room`."""
        for index in self.ahead(start):
            picture = self.pictures[index]
            if picture.start >= start + count:
                break
            if self.names[index] not in self._ready:
                return max(picture.start - start, 0)
            if self._whole and picture.stop > start + count:
                fits = picture.stop - start <= room
                return picture.stop - start if fits else max(picture.start - start, 0)
        return count

    def runs(self, start: int, stop: int) -> Iterator[tuple[int, range]]:
        """Each picture that has some of these positions, and which of its own rows they are."""
        for index in self.ahead(start):
            first, end = self.pictures[index].start, self._stops[index]
            if first >= stop:
                return
            yield index, range(max(start, first) - first, min(stop, end) - first)

    def id(self, index: int) -> int:
        return self._ready[self.names[index]].id

    def text(self, tokens: "array[int]") -> "array[int]":
        """The tokens without the pictures' rows. It is valid until the next call."""
        self._text[self._stops[-1] - self.rows :] = tokens[self._stops[-1] :]
        return self._text

    def place(self, table: Records, start: int) -> None:
        """Correct the plain places of rows from `start` on."""
        turns = table.view(np.int32).reshape(len(table), -1)[:, :3]
        turns += self._shifts[self.ahead(start).start]
        for index, rows in self.runs(start, start + len(table)):
            picture, shift = self.pictures[index], self._shifts[index]
            own = slice(picture.start + rows.start - start, picture.start + rows.stop - start)
            down, across = np.divmod(np.array(rows), picture.grid[1])
            table["time"][own] = time = picture.start + shift
            table["down"][own], table["across"][own] = time + down, time + across
            if self._whole:
                table["sight"][own] = picture.stop
            turns[own.stop :] += self._shifts[index + 1] - shift


def places(sequences: Records, albums: Iterable[tuple[int, Album]]) -> Records:
    """`Batch.places`. Each album comes with its sequence's index."""
    counts = sequences["count"]
    positions = np.repeat(sequences["position"] - sequences["row"], counts)
    positions += np.arange(len(positions), dtype=np.int32)
    table: Records = (positions[:, None] + np.array([0, 0, 0, 1], np.int32)).view(PLACE).ravel()
    for index, album in albums:
        row, count, position, *_ = sequences[index].item()
        album.place(table[row : row + count], position)
    return table
