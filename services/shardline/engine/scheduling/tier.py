"""One memory's page numbers, and the order in which it gives up what no sequence holds."""

from collections import OrderedDict, deque
from enum import IntEnum

from shardline.engine.scheduling.snapshot import Snapshot

Item = int | Snapshot  # a page of keys and values, by its number, or a snapshot
_MINOR_AGING = 8


class Worth(IntEnum):
    SPENT = 0  # unlikely to be used again, so it goes first
    MINOR = 1  # saves few tokens for its size, so it ages faster
    FULL = 2


class Tier:
    """Times count the sequences that have ended."""

    def __init__(self, first: int, size: int) -> None:
        self.size = size
        self.blank: list[int] = []
        self.draining: deque[int] = deque()  # blank, but a copy may still be reading them
        # Never used. These come after `blank`, since memory is committed only as it is touched.
        self.fresh = range(first, first + size)
        # By worth: when each was last used, oldest first. A page comes after all that follow it in
        # a sequence, so a prefix is evicted from its end and what remains can still match.
        self.idle: list[OrderedDict[Item, int]] = [OrderedDict() for _ in Worth]

    @property
    def unused(self) -> int:
        return len(self.blank) + len(self.fresh) + len(self.draining)

    @property
    def oldest(self) -> int | None:
        """When the coldest item of full worth was last used."""
        return next(iter(self.idle[Worth.FULL].values()), None)

    def take(self, count: int) -> list[int]:
        pages = self.blank[: -count - 1 : -1]
        del self.blank[len(self.blank) - len(pages) :]
        if missing := count - len(pages):
            pages += self.fresh[:missing]
            self.fresh = self.fresh[missing:]
            pages += [self.draining.popleft() for _ in range(count - len(pages))]
        return pages

    def withdraw(self, item: Item) -> None:
        spent, minor, full = self.idle
        if full.pop(item, None) is None and spent.pop(item, None) is None:
            minor.pop(item, None)

    def evict(self, now: int) -> tuple[Item, Worth, int] | None:
        spent, minor, full = self.idle
        if spent:
            worth = Worth.SPENT
        elif minor and (not full or _MINOR_AGING * _age(minor, now) >= _age(full, now)):
            worth = Worth.MINOR
        elif full:
            worth = Worth.FULL
        else:
            return None
        item, used = self.idle[worth].popitem(last=False)
        return item, worth, used


def _age(items: OrderedDict[Item, int], now: int) -> int:
    return now - next(iter(items.values()))
