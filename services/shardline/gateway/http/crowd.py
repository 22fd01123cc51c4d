"""Keeps the number of connections below the descriptor limit, so that a probe always gets in."""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable

log = logging.getLogger(__name__)

Dismiss = Callable[[], None]  # closes one connection

_WARNING_SECONDS = 10


class Crowd:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._members: set[Dismiss] = set()
        self._waiting: OrderedDict[Dismiss, None] = OrderedDict()  # silent for longest first
        self._warned_at = -math.inf

    @property
    def is_over_limit(self) -> bool:
        return len(self._members) > self.limit

    def join(self, member: Dismiss) -> None:
        """At the limit, the newcomer takes the place of one that has no whole request."""
        self._members.add(member)
        if self.is_over_limit:
            self._warn()
        while self.is_over_limit and self._waiting:
            dismiss = next(iter(self._waiting))
            self.leave(dismiss)
            dismiss()
        self._waiting[member] = None

    def mark(self, member: Dismiss, is_waiting: bool) -> None:
        """Say whether the server now waits for this client to send."""
        self._waiting.pop(member, None)
        if is_waiting and member in self._members:
            self._waiting[member] = None

    def leave(self, member: Dismiss) -> None:
        self._members.discard(member)
        self._waiting.pop(member, None)

    def _warn(self) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(
                "At the limit of %d connections: closing those that have been silent for longest. "
                "The limit follows `ulimit -n` and --max-queue.",
                self.limit,
            )
