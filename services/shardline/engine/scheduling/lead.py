"""Decides how many steps may be in flight.

A pipeline has one for each stage. A single stage has a second that waits on the device, which hides
the trip to the engine and back only if that takes less than a step. So short steps get a third.
"""

from collections.abc import Collection

from shardline.engine.plan import ReplicaPlan
from shardline.engine.scheduling.builder import StepBuilder
from shardline.engine.scheduling.sequence import Sequence

# Between results. Where the host is the bound, that is more than a step takes, but never less.
_SHORT_SECONDS = 0.0015
_LONGEST_SECONDS = 0.012  # a stall teaches no more than this
_LEARNING = 0.125


class Lead:
    def __init__(self, plan: ReplicaPlan) -> None:
        self._usual = max(len(plan.stages), 2)
        # Two steps past a stop token, a slot's state would be of no use to the next turn.
        self._may_grow = plan.on_one_gpu and not plan.recurrent
        self._pace = 2 * _SHORT_SECONDS  # of the latest steps of plain decodes

    def learn(self, builder: StepBuilder, seconds: float) -> None:
        if builder.is_plain:
            self._pace += _LEARNING * (min(seconds, _LONGEST_SECONDS) - self._pace)

    def allows(
        self, in_flight: Collection[StepBuilder], running: list[Sequence], crowded: bool
    ) -> bool:
        """Whether a further step may be built. If it is `crowded`, others would pay for a third."""
        if len(in_flight) != self._usual:
            return len(in_flight) < self._usual
        return (
            self._may_grow
            and self._pace < _SHORT_SECONDS
            and not crowded
            and all(each.is_plain for each in in_flight)
            and not any(each.needs_tokens or each.scheduled < each.prefill_end for each in running)
        )
