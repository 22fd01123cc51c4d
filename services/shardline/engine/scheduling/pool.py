"""What each page holds, on the device and on the host, and who holds it.

Keys and values share the pages with snapshots. Whatever is cached is in one place only: the device
evicts to the host, and the host forgets.

Short requests that nobody follows up would fill the bus with their snapshots. So those cross on
credit: a host's tier of them at first, and then two for each request that comes back.
"""

from collections.abc import Iterable, Sequence

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.keys import pages_for
from shardline.engine.scheduling.moves import Moves
from shardline.engine.scheduling.snapshot import Snapshot
from shardline.engine.scheduling.tier import Item, Tier, Worth

_MOST_CLEARED_SHARE = 16  # of the device's pages, the inverse
_LEAST_RESTORED = 16  # pages in one move


class Pool:
    def __init__(self, plan: ReplicaPlan) -> None:
        limits = plan.limits
        self.device = Tier(0, limits.pages)
        self.host = Tier(limits.pages, limits.host_pages)
        self.moves = Moves()
        self.now = 0  # the tiers' time
        self.snapshots: dict[bytes, list[Snapshot]] = {}  # by their keys
        self.num_snapshots = 0
        self.followed: set[int] = set()  # pages that a draft model has filled too
        self._room = plan.pool_pages
        self._state_pages = limits.snapshot_pages
        self._holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._credit = limits.host_pages  # pages of slight snapshots that may go to the host
        self._cleared = 0  # pages that are kept blank: what two steps can take
        if limits.host_pages and plan.copies_beside:
            wanted = 2 * (pages_for(limits.step_tokens) + limits.snapshot_pages)
            self._cleared = min(wanted, limits.pages // _MOST_CLEARED_SHARE)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        """Pages that sequences may still take."""
        return self._room - len(self._holders)

    # Keys and values

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix, in either tier."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def knows(self, key: bytes) -> bool:
        return key in self._page_of

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(page in self._holders for page in pages)

    def share(self, pages: Iterable[int]) -> list[int]:
        """Keep matched pages from eviction. Returns the places of those that need `restore`."""
        device, holders, on_host = self.device, self._holders, []
        for place, page in enumerate(pages):
            if page in holders:
                holders[page] += 1
            elif page < device.size:
                device.withdraw(page)
                holders[page] = 1
            else:
                self.host.withdraw(page)
                on_host.append(place)
        return on_host

    def restore(self, pages: list[int], places: list[int]) -> None:
        """In parts, so that what makes room on the device finds room on the host."""
        start = 0
        while start < len(places):
            part = places[start : start + max(self.device.unused, _LEAST_RESTORED)]
            sources, targets = [pages[place] for place in part], self.take(len(part))
            self.moves.copy(sources, targets)
            for place, source, target in zip(part, sources, targets, strict=True):
                self._rename(source, target)
                pages[place] = target
            self.host.blank += sources
            start += len(part)

    def take(self, count: int) -> list[int]:
        """Pages of the device, with one holder."""
        pages = self._take(self.device, count)
        self._holders.update(dict.fromkeys(pages, 1))
        self.followed.difference_update(pages)
        return pages

    def publish(self, keys: Iterable[bytes], pages: Iterable[int]) -> int:
        """Make held pages findable, in place of idle ones with the same content.

        Returns how many there are up to the last whose content was known already.
        """
        known = 0
        for count, (key, page) in enumerate(zip(keys, pages, strict=True), 1):
            other = self._page_of.get(key)
            if other == page:
                continue
            if other is not None:
                known = count
                if other in self._holders:
                    continue
                self.drop(other)
            self._page_of[key], self._key_of[page] = page, key
        return known

    def forget(self, pages: Iterable[int]) -> None:
        """Make pages unfindable."""
        for page in pages:
            if (key := self._key_of.pop(page, None)) is not None:
                del self._page_of[key]

    def release(self, pages: Sequence[int], worth: Worth) -> None:
        holders, idle = self._holders, self.device.idle[worth]
        for page in reversed(pages):
            if holders[page] > 1:
                holders[page] -= 1
                continue
            del holders[page]
            if page in self._key_of:
                idle[page] = self.now
            else:
                self.device.blank.append(page)

    # Snapshots

    def save(self, snapshot: Snapshot, slot: int, tail_page: int | None) -> bool:
        """Returns whether there was room."""
        size = self._state_pages + (tail_page is not None)
        tier = self.device if size <= self.device.size - self.held else self.host
        if tier is self.host and not self._clear_host(size):
            return False
        snapshot.pages = self._take(tier, size)
        self.moves.save(slot, snapshot.pages[: self._state_pages])
        if tail_page is not None:
            self.moves.copy([tail_page], snapshot.pages[-1:])
        self.snapshots.setdefault(snapshot.key, []).append(snapshot)
        self.num_snapshots += 1
        self.touch(snapshot, Worth.FULL)
        return True

    def load(self, snapshot: Snapshot, slot: int) -> list[int]:
        """Returns a new page with the keys and values of its tail, if it has one."""
        self.moves.load(slot, snapshot.pages[: self._state_pages])
        snapshot.slight = False
        self.touch(snapshot, Worth.FULL)
        if not snapshot.tail:
            return []
        # To make room, the device may evict it, but only the host's pages get overwritten.
        source = snapshot.pages[-1]
        self.host.withdraw(snapshot)
        pages = self.take(1)
        if pages != [source]:
            self.moves.copy([source], pages)
        self.touch(snapshot, Worth.FULL)
        return pages

    def touch(self, snapshot: Snapshot, worth: Worth) -> None:
        if snapshot.pages:
            tier = self._tier(snapshot.pages[0])
            tier.withdraw(snapshot)
            tier.idle[worth][snapshot] = self.now

    def note_return(self) -> None:
        """A request goes on from an earlier one, whether or not it found its snapshot."""
        self._credit = min(self._credit + 2 * (self._state_pages + 1), self.host.size)

    # Eviction

    def clear_ahead(self) -> None:
        """Evict before it is needed, so that a step seldom waits for a copy to the host."""
        if 4 * self.device.unused < 3 * self._cleared:  # so that moves are few and large
            self._clear_device(self._cleared)

    def drop(self, item: Item) -> None:
        pages = [item] if isinstance(item, int) else item.pages
        if not pages:
            return
        tier = self._tier(pages[0])
        tier.withdraw(item)
        tier.blank += pages
        if isinstance(item, int):
            del self._page_of[self._key_of.pop(item)]
            return
        item.pages = []
        self.num_snapshots -= 1
        self.snapshots[item.key].remove(item)
        if not self.snapshots[item.key]:
            del self.snapshots[item.key]

    def _take(self, tier: Tier, count: int) -> list[int]:
        if tier is self.device:
            self._clear_device(count)
        return tier.take(count)

    def _clear_device(self, count: int) -> None:
        while self.device.unused < count and (evicted := self.device.evict(self.now)):
            item, worth, used = evicted
            sources = [item] if isinstance(item, int) else item.pages
            if worth == Worth.SPENT or not (self._charge(item) and self._clear_host(len(sources))):
                self.drop(item)
                continue
            targets = self._take(self.host, len(sources))
            self.moves.send_to_host(sources, targets)
            self.device.draining += sources
            if isinstance(item, int):
                self._rename(item, targets[0])
                item = targets[0]
            else:
                item.pages = targets
            self.host.idle[worth][item] = used

    def _charge(self, item: Item) -> bool:
        """Returns whether it may cross the bus."""
        cost = len(item.pages) if isinstance(item, Snapshot) and item.slight else 0
        if cost > self._credit:
            return False
        self._credit -= cost
        return True

    def _clear_host(self, count: int) -> bool:
        if count > self.host.size:
            return False
        while self.host.unused < count:
            if not (evicted := self.host.evict(self.now)):
                return False
            self.drop(evicted[0])
        return True

    def _rename(self, page: int, to: int) -> None:
        key = self._key_of[to] = self._key_of.pop(page)
        self._page_of[key] = to

    def _tier(self, page: int) -> Tier:
        return self.device if page < self.device.size else self.host
