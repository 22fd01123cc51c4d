"""Gives sequences their pages and slots, and starts them as late as the prefix cache allows.

Every stage runs steps in the order of their making. So a page or slot may be shared or reused as
soon as the last step that writes it has been built, without waiting for that step to return.
"""

from array import array
from collections import OrderedDict

import numpy as np

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.pages import PagePool, extend_keys, pages_for
from shardline.engine.scheduling.sequence import Sequence
from shardline.kernels.batch import PAGE_TOKENS, Ints

# A template renders the start of a reply differently once that reply is history, so the next turn
# repeats a prompt only up to a few tokens before its end.
_REWRITTEN_TOKENS = 8


class Cache:
    def __init__(self, plan: ReplicaPlan) -> None:
        self.pages = PagePool(plan.limits.pages)
        self._recurrent = plan.recurrent
        self._free_slots = list(reversed(range(plan.max_running)))
        # Recurrent state cannot be rewound, so a prefix is only usable up to a snapshot: a spare
        # slot with the state at the end of a page, filed under that page's key, oldest first.
        self._spare_slots = list(range(plan.max_running, plan.limits.slots))
        self._takes_snapshots = plan.recurrent and bool(self._spare_slots)
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._copies = array("i")  # (from, to) pairs for the start of the next step

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def next_key(self, sequence: Sequence) -> bytes | None:
        """The key of the first page that a waiting sequence could use but would not find."""
        keys = self._usable_keys(sequence)
        found = len(self.pages.match(keys))
        return keys[found] if found < len(keys) else None

    def admit(self, sequence: Sequence, reserve: int) -> bool:
        """Take a slot and pages for all its known tokens, if `reserve` pages stay free."""
        keys = self._usable_keys(sequence)
        shared = self.pages.match(keys)
        matched = len(shared)
        if self._recurrent:
            while shared and keys[len(shared) - 1] not in self._snapshots:
                shared.pop()
        total = pages_for(len(sequence.tokens))
        needed = total - self.pages.count_held(shared)
        if not self._free_slots or needed + reserve > self.pages.free:
            return False

        self.pages.share(shared)
        own = [self.pages.take() for _ in range(total - len(shared))]
        sequence.start(self._free_slots.pop(), array("i", shared + own), len(shared))
        if self._recurrent and shared:
            key = keys[len(shared) - 1]
            self._snapshots.move_to_end(key)
            self._copies.extend((self._snapshots[key], sequence.slot))
        if self._takes_snapshots and sequence.request.cache_prompt:
            # One for this conversation's next turn, and one where it parts from another: that is
            # the end of something shared, such as a system prompt.
            ends = {(len(sequence.request.prompt) - _REWRITTEN_TOKENS) // PAGE_TOKENS, matched}
            sequence.snapshot_points = sorted(
                end * PAGE_TOKENS for end in ends if end > len(shared)
            )
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer later steps what the steps built so far compute."""
        extend_keys(sequence.keys, sequence.tokens, sequence.request.cache_scope)
        new = slice(sequence.published, min(sequence.scheduled // PAGE_TOKENS, len(sequence.keys)))
        self.pages.publish(sequence.keys[new], sequence.pages[new])
        sequence.published = new.stop
        if sequence.snapshot_points and sequence.snapshot_points[0] == sequence.scheduled:
            self._snapshot(
                sequence.keys[sequence.snapshot_points.pop(0) // PAGE_TOKENS - 1], sequence.slot
            )

    def release(self, sequence: Sequence, sound: bool = True) -> None:
        """What is not `sound` may hold NaNs, and is kept from later sequences."""
        if sound:
            self.publish(sequence)
        else:
            self.pages.forget(sequence.pages)
            self._spare_slots += [
                self._snapshots.pop(key) for key in sequence.keys if key in self._snapshots
            ]
        self.pages.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.halt()

    def take_copies(self) -> Ints:
        copies, self._copies = self._copies, array("i")
        return np.frombuffer(copies, np.int32).reshape(-1, 2)

    def _usable_keys(self, sequence: Sequence) -> list[bytes]:
        if not sequence.reads_cache:
            return []
        extend_keys(sequence.keys, sequence.tokens, sequence.request.cache_scope)
        return sequence.keys[: (len(sequence.tokens) - 1) // PAGE_TOKENS]  # the last row must run

    def _snapshot(self, key: bytes, slot: int) -> None:
        if key in self._snapshots:
            return
        spare = self._spare_slots.pop() if self._spare_slots else self._snapshots.popitem(False)[1]
        self._snapshots[key] = spare
        self._copies.extend((slot, spare))
