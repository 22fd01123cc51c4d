"""Chooses a replica: the one that has a prompt's start in its cache, unless it is overloaded."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from shardline.engine.request import Request
from shardline.engine.scheduling.keys import extend_keys

_REMEMBERED_PAGES = 1 << 17
_SLACK = 4  # requests that a replica may have beyond its fair share, for the sake of its cache


@dataclass(frozen=True)
class Occupancy:
    requests: int
    capacity: int


class ReplicaChooser:
    def __init__(self) -> None:
        self._homes: OrderedDict[bytes, int] = OrderedDict()  # by page key, oldest first

    def choose(self, request: Request, ready: Mapping[int, Occupancy]) -> int:
        keys: list[bytes] = []
        extend_keys(keys, array("i", request.prompt), request.cache_scope, request.pictures)
        idlest = min(ready, key=lambda index: ready[index].requests / ready[index].capacity)
        homes = (self._homes.get(key) for key in reversed(keys))
        home = next((index for index in homes if index in ready), None)
        if home is None or not request.cache_prompt or _overloaded(ready[home], ready[idlest]):
            home = idlest
        for key in keys:
            self._homes[key] = home
            self._homes.move_to_end(key)
        while len(self._homes) > _REMEMBERED_PAGES:
            self._homes.popitem(last=False)
        return home

    def forget(self, replica: int) -> None:
        """Its cache is gone."""
        self._homes = OrderedDict(item for item in self._homes.items() if item[1] != replica)


def _overloaded(home: Occupancy, idlest: Occupancy) -> bool:
    if home.requests >= home.capacity and idlest.requests < idlest.capacity:
        return True
    fair_share = idlest.requests / idlest.capacity * home.capacity
    return home.requests > 1.25 * fair_share + _SLACK
