"""Gives sequences their pages and slots, and starts them as late as the prefix cache allows.

Every stage runs steps in the order of their making. So a page or slot may be shared or reused as
soon as the last step that writes it has been built, without waiting for that step to return.
"""

from array import array
from collections.abc import Iterable

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.history import History
from shardline.engine.scheduling.keeper import Keeper
from shardline.engine.scheduling.keys import common_pages, pages_for
from shardline.engine.scheduling.pool import Pool
from shardline.engine.scheduling.sequence import Sequence
from shardline.engine.scheduling.snapshot import Snapshot
from shardline.engine.scheduling.tier import Worth
from shardline.engine.statistics import Counters
from shardline.kernels.batch import PAGE_TOKENS


class Cache:
    def __init__(self, plan: ReplicaPlan, counters: Counters) -> None:
        self.pool = Pool(plan)
        self._counters = counters
        self._keeper = Keeper(plan, self.pool) if plan.recurrent else None
        self._history = History()
        self._free_slots = list(reversed(range(plan.max_running)))

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    # Sequences that wait

    def estimate_rows(self, sequence: Sequence) -> int:
        """What it would have to compute. Cheap to ask again, as it overlooks evictions."""
        usable = self._usable_pages(sequence)
        while sequence.known < usable and self.pool.knows(sequence.keys[sequence.known]):
            sequence.known += 1
        return len(sequence.tokens) - sequence.known * PAGE_TOKENS

    def leader(self, sequence: Sequence, prefilling: Iterable[Sequence]) -> Sequence | None:
        """One that is about to compute a start which this one could then use."""
        for other in prefilling:
            if other.mask is not None and (common := self._shared_ahead(other, sequence)):
                offered = common * PAGE_TOKENS
                if self._keeper:
                    offered = other.past_picture(offered)
                    offered = max((p for p in other.snapshot_points if p <= offered), default=0)
                pages, snapshot, _ = self._look_up(sequence)
                if offered > _position(pages, snapshot):
                    return other
        return None

    def plan_branches(self, sequence: Sequence, waiting: Iterable[Sequence]) -> None:
        """Have it keep its state wherever a waiting prompt parts from its own."""
        if self._keeper:
            for other in waiting:
                if not other.running and (common := self._shared_ahead(sequence, other)):
                    self._keeper.plan_branch(sequence, common)

    def admit(self, sequence: Sequence, reserve: int) -> bool:
        """Take a slot and pages for all its known tokens, if `reserve` pages stay free."""
        pool, total = self.pool, pages_for(len(sequence.tokens))
        pages, snapshot, matched = self._look_up(sequence)
        if not self._free_slots or total - pool.count_held(pages) + reserve > pool.free:
            return False
        slot, position = self._free_slots.pop(), _position(pages, snapshot)
        on_host = pool.share(pages)
        if snapshot:
            pages += pool.load(snapshot, slot)
        pool.restore(pages, on_host)
        sequence.start(slot, array("i", pages + pool.take(total - len(pages))), position)
        sequence.restored = bool(on_host)
        self._counters.cached_tokens += position
        self._counters.restored_tokens += len(on_host) * PAGE_TOKENS
        self._recognize(sequence, matched)
        if self._keeper:
            self._keeper.begin(sequence, snapshot, matched)
        return True

    # Sequences that run

    def publish(self, sequence: Sequence) -> None:
        """Offer later steps what the steps built so far compute."""
        self._publish_from(sequence, sequence.published)
        points = sequence.snapshot_points
        if self._keeper and points and points[0] == sequence.scheduled:
            self._keeper.pass_point(sequence)

    def release(self, sequence: Sequence, sound: bool = True, goes_on: bool = False) -> None:
        """What is not `sound` may hold NaNs, and is kept from later sequences."""
        pool = self.pool
        pool.now += 1
        if sound:
            # Pages that had a held twin when they were new may now take its place.
            self._publish_from(sequence, sequence.inherited)
            self._history.note_end(
                sequence.keys, sequence.published, sequence.prompt_pages, pool.now
            )
            self._leave_cached(sequence, goes_on)
        else:
            pool.forget(sequence.pages)
            for snapshot in [s for key in sequence.keys for s in pool.snapshots.get(key, ())]:
                pool.drop(snapshot)
            pool.release(sequence.pages, Worth.SPENT)
        self._free_slots.append(sequence.slot)
        sequence.halt()

    def _publish_from(self, sequence: Sequence, start: int) -> None:
        sequence.extend_keys()
        new = slice(start, min(sequence.scheduled // PAGE_TOKENS, len(sequence.keys)))
        if known := self.pool.publish(sequence.keys[new], sequence.pages[new]):
            sequence.common = max(sequence.common, start + known)
        sequence.published = new.stop

    def _leave_cached(self, sequence: Sequence, goes_on: bool) -> None:
        """Release its pages from the last, and put each snapshot just ahead of its own pages."""
        pool, pages = self.pool, sequence.pages
        snapshots = self._keeper.end(sequence, goes_on) if self._keeper else []
        reached = len(pages)
        if self._keeper:
            reached = max([sequence.common, *(each.full_pages for each, _ in snapshots[:1])])
        if sequence.passing:
            kept = (each.full_pages for each, worth in snapshots if worth != Worth.SPENT)
            reached = max([sequence.inherited, *kept])
        pool.release(pages[reached:], Worth.SPENT)
        for snapshot, worth in snapshots:
            if worth is not None:
                pool.release(pages[snapshot.full_pages : reached], Worth.FULL)
                reached = min(reached, snapshot.full_pages)
                pool.touch(snapshot, worth)
        pool.release(pages[:reached], Worth.FULL)

    def _recognize(self, sequence: Sequence, matched: int) -> None:
        """Count what it computes again, and see whether it is worth keeping this time.

        Conversations that take turns in too little memory would each evict the next to return. So
        one that was away for longer than all that are cached displaces none of them.
        """
        mark = self._history.find(sequence.keys[: self._usable_pages(sequence)])
        computed = max(matched, mark.pages if mark else 0) * PAGE_TOKENS
        self._counters.recomputed_tokens += max(computed - sequence.scheduled, 0)
        if mark is None or sequence.arrived is None:  # it is new, or was pre-empted
            return
        sequence.returned = True
        missed = sequence.inherited < mark.prompt_pages
        self._history.note_return(missed)
        if missed and self._history.thrashing:
            times = (self.pool.host.oldest, self.pool.device.oldest)
            sequence.passing = any(times) and all(time >= mark.time for time in times if time)

    def _look_up(self, sequence: Sequence) -> tuple[list[int], Snapshot | None, int]:
        """The pages and the state that it can start from, and how many of its pages are known."""
        usable = self._usable_pages(sequence)
        pages = self.pool.match(sequence.keys[:usable])
        if not self._keeper:
            return pages, None, len(pages)
        snapshot = self._keeper.find(sequence, len(pages))
        return pages[: snapshot.full_pages if snapshot else 0], snapshot, len(pages)

    def _shared_ahead(self, running: Sequence, waiting: Sequence) -> int:
        """Their pages in common, if the running one has yet to compute some of them."""
        page, usable = running.scheduled // PAGE_TOKENS, self._usable_pages(waiting)
        if page >= min(usable, len(running.keys)) or running.keys[page] != waiting.keys[page]:
            return 0
        return min(common_pages(running.keys, waiting.keys), usable)

    def _usable_pages(self, sequence: Sequence) -> int:
        """Their keys are there afterwards."""
        if not sequence.reads_cache:
            return 0
        if len(sequence.keys) < len(sequence.tokens) // PAGE_TOKENS:
            sequence.extend_keys()
        return (len(sequence.tokens) - 1) // PAGE_TOKENS  # the last row must run


def _position(pages: list[int], snapshot: Snapshot | None) -> int:
    return snapshot.position if snapshot else len(pages) * PAGE_TOKENS
