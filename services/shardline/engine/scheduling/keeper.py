"""Decides which recurrent state is kept, and for how long.

State cannot be rewound, so a prefix is only usable up to a snapshot. A turn leaves two: one at the
end of its reply, and one just before the end of its prompt, for templates that rewrite a reply.
"""

from collections import OrderedDict

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.pool import Pool
from shardline.engine.scheduling.sequence import Sequence
from shardline.engine.scheduling.snapshot import Role, Snapshot
from shardline.engine.scheduling.tier import Worth
from shardline.kernels.batch import PAGE_TOKENS

_LEAST_BRANCH_TOKENS = 2 * PAGE_TOKENS  # that a snapshot for other prompts must save them
_SHORT_PAGES = 4096 // PAGE_TOKENS


class Keeper:
    def __init__(self, plan: ReplicaPlan, pool: Pool) -> None:
        self._pool = pool
        self._state_pages = plan.limits.snapshot_pages
        self._most_doubtful = plan.doubtful_snapshots
        self._doubtful: OrderedDict[Snapshot, None] = OrderedDict()

    def find(self, sequence: Sequence, pages: int) -> Snapshot | None:
        """The latest that it can go on from, given that so many of its pages are known."""
        for key in filter(self._pool.snapshots.__contains__, reversed(sequence.keys[:pages])):
            usable = [s for s in self._pool.snapshots[key] if s.leads_into(sequence.tokens)]
            if usable := [s for s in usable if _is_told_apart(sequence, s.position)]:
                return max(usable, key=lambda snapshot: snapshot.position)
        return None

    def begin(self, sequence: Sequence, resumed: Snapshot | None, matched: int) -> None:
        """Plan its snapshots. Past `matched` pages, it parts from all that is known."""
        sequence.resumed = resumed
        if sequence.returned:
            self._pool.note_return()
        if resumed and resumed.role != Role.TURN:
            resumed.role = Role.SHARED
            self._doubtful.pop(resumed, None)
        if not sequence.request.cache_prompt:
            return
        if sequence.anchor_point > sequence.scheduled:
            sequence.snapshot_points = [sequence.anchor_point]
        if not (resumed and resumed.role == Role.TURN):  # or it only parts from its last reply
            self.plan_branch(sequence, matched)

    def plan_branch(self, sequence: Sequence, pages: int) -> None:
        """Have it leave a snapshot for a prompt that shares so many pages, unless one is near."""
        position, points = sequence.past_picture(pages * PAGE_TOKENS), sequence.snapshot_points
        before = max(point for point in (0, sequence.scheduled, *points) if point <= position)
        ahead = sequence.scheduled < position < sequence.prefill_end
        if ahead and position - before >= _LEAST_BRANCH_TOKENS and sequence.request.cache_prompt:
            sequence.snapshot_points = sorted([*points, position])

    def pass_point(self, sequence: Sequence) -> None:
        if sequence.snapshot_points.pop(0) != sequence.anchor_point:
            if branch := self._take(sequence, Role.BRANCH):
                self._pool.touch(branch, Worth.MINOR if sequence.passing else Worth.FULL)
            return
        if resumed := sequence.resumed:
            if resumed.role == Role.SUPERSEDED:  # by another sequence, since this one began
                resumed.role = Role.SHARED
                self._doubtful.pop(resumed, None)
                self._pool.touch(resumed, Worth.FULL)
            self._supersede(resumed.part())
            self._supersede(resumed)
        sequence.anchor = self._take(sequence, Role.TURN)

    def end(self, sequence: Sequence, goes_on: bool) -> list[tuple[Snapshot, Worth | None]]:
        """Returns the snapshots on its way, deepest first, and the worth of those that it renews.

        A sequence that `goes_on` has been pre-empted, so there is no room to spare.
        """
        resumed = sequence.resumed
        anchor = sequence.anchor or (resumed if resumed and resumed.role == Role.TURN else None)
        last = None if goes_on else self._take_last(sequence, anchor)
        worths = {each: Worth.FULL for each in (anchor, last) if each and each.role == Role.TURN}
        if anchor in worths and last in worths:
            # One of the two mostly saves no more than the other does, or than a reply.
            if resumed and resumed.ends_reply:
                worths[anchor] = Worth.MINOR
            elif resumed or last.full_pages - anchor.full_pages < self._state_pages:
                worths[last] = Worth.MINOR
        if sequence.passing:
            worths = dict.fromkeys(worths, Worth.SPENT)
        index = self._pool.snapshots
        keys = filter(index.__contains__, reversed(sequence.keys[: sequence.published]))
        return [
            (each, Worth.FULL if each.role == Role.SHARED else worths.get(each))
            for key in keys
            for each in index[key]
        ]

    def _take_last(self, sequence: Sequence, anchor: Snapshot | None) -> Snapshot | None:
        start = anchor or sequence.resumed
        gain = sequence.scheduled - (start.position if start else 0)
        known = sequence.scheduled <= len(sequence.tokens)  # or a token is still on the device
        replied = len(sequence.tokens) > len(sequence.request.prompt) + 1
        interrupted = sequence.scheduled < sequence.prefill_end
        wanted = sequence.request.cache_prompt and (replied or interrupted)
        if not (wanted and known and gain >= PAGE_TOKENS):
            return None
        if anchor:
            self._supersede(anchor.part())
        if last := self._take(sequence, Role.TURN):
            last.ends_reply = replied
            if anchor and anchor.role == Role.TURN:
                last.part()
                last.partner, anchor.partner = anchor, last
        return last

    def _take(self, sequence: Sequence, role: Role) -> Snapshot | None:
        position = sequence.scheduled
        if not _is_told_apart(sequence, position):
            return None
        pages = position // PAGE_TOKENS
        key, tail = sequence.keys[pages - 1], sequence.tokens[pages * PAGE_TOKENS : position]
        for twin in self._pool.snapshots.get(key, ()):
            if twin.tail == tail:
                twin.role = role if twin.role == Role.SUPERSEDED else twin.role
                self._pool.touch(twin, Worth.FULL)
                return twin
        snapshot = Snapshot(key, position, tail, role)
        if not sequence.returned and pages < self._state_pages:
            snapshot.slight = role == Role.TURN and pages < _SHORT_PAGES
            self._doubt(snapshot)
        saved = self._pool.save(snapshot, sequence.slot, sequence.pages[pages] if tail else None)
        return snapshot if saved else None

    def _supersede(self, snapshot: Snapshot | None) -> None:
        if snapshot and snapshot.role == Role.TURN:
            snapshot.role = Role.SUPERSEDED
            self._pool.touch(snapshot, Worth.SPENT)
            self._doubt(snapshot)

    def _doubt(self, snapshot: Snapshot) -> None:
        if self._most_doubtful is not None:
            self._doubtful[snapshot] = None
            if len(self._doubtful) > self._most_doubtful:
                self._pool.drop(self._doubtful.popitem(last=False)[0])


def _is_told_apart(sequence: Sequence, position: int) -> bool:
    """Whether a key and a tail say all that came before. A tail's tokens do not show pixels."""
    return not (sequence.album and sequence.album.begins_in_tail(position))
