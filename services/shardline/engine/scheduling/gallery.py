"""Decides which picture the tower works on, and whose rows the first stage keeps.

A picture is encoded only once a running sequence is sure to compute some of its rows. The stage
keeps them for as long as it has room, since a hit in the prefix cache may end among them.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from itertools import count

from shardline.engine.request import Picture, Request
from shardline.engine.scheduling.album import Album, Held
from shardline.engine.scheduling.sequence import Sequence
from shardline.model.projector_source import Projector
from shardline.worker.wire import Slice


class Gallery:
    def __init__(self, projector: Projector) -> None:
        self._projector = projector
        self._ids = count()
        self._ready: OrderedDict[Hashable, Held] = OrderedDict()  # the longest unneeded first
        self._begun: tuple[Hashable, Held] | None = None
        self.busy = False  # whether a slice is in flight

    def album(self, request: Request) -> Album:
        return Album(request, self._projector.whole, self._ready)

    def next_slice(self, running: Iterable[Sequence]) -> Slice | None:
        if self.busy:
            return None
        needed, wanted = self._demand(running)
        if self._begun and self._begun[0] in wanted:
            self.busy = True
            return Slice(self._begun[1].id)
        if not wanted:
            return None
        name, picture = next(iter(wanted.items()))
        room = self._projector.held_rows - picture.rows
        if needed and sum(self._ready[each].rows for each in needed) > room:
            return None  # until steps have used some
        dropped, held = [], sum(each.rows for each in self._ready.values())
        for other in [each for each in self._ready if each not in needed]:
            if held > room:
                held -= self._ready[other].rows
                dropped.append(self._ready.pop(other).id)
        self._begun, self.busy = (name, Held(next(self._ids), picture.rows)), True
        return Slice(self._begun[1].id, picture.size, picture.pixels, dropped)

    def take(self, finished: bool) -> None:
        """The answer to the slice in flight."""
        self.busy = False
        if finished and self._begun:
            (name, held), self._begun = self._begun, None
            self._ready[name] = held

    def _demand(self, running: Iterable[Sequence]) -> tuple[set[Hashable], dict[Hashable, Picture]]:
        """The encoded pictures that sequences can get to, and the first that each then lacks.

        So what cannot be dropped is used up without the tower's help.
        """
        needed: set[Hashable] = set()
        wanted: dict[Hashable, Picture] = {}
        for sequence in running:
            if not (album := sequence.album):
                continue
            for index in album.ahead(sequence.scheduled):
                if (name := album.names[index]) not in self._ready:
                    wanted.setdefault(name, album.pictures[index])
                    break
                needed.add(name)
                self._ready.move_to_end(name)
        return needed, wanted
