"""Keeps one replica serving: runs an epoch until something fails, mends that, runs another."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from shardline.engine.cluster.cluster import Cluster
from shardline.engine.cluster.site import Site
from shardline.engine.engine import EpochSpec
from shardline.engine.messages import Cancel, Report, Submit
from shardline.engine.request import Update
from shardline.engine.statistics import Counters, Load, StageCounters, Statistics
from shardline.fleet.crew import Crew
from shardline.fleet.errors import FleetError
from shardline.fleet.seat import Failure, Seat
from shardline.fleet.settings import FleetSettings
from shardline.fleet.status import ReplicaState, ReplicaStatus
from shardline.fleet.tasks import first, together
from shardline.worker.channels import Channels, Inbox
from shardline.worker.devices.names import CPU
from shardline.worker.stage import Wiring

log = logging.getLogger(__name__)

_GPU_STEP_SECONDS = 120.0
_CPU_STEP_SECONDS = 600.0  # one chunk of a large model's prompt takes minutes on a few cores
_FIRST_BACKOFF_SECONDS = 0.5
_LONGEST_BACKOFF_SECONDS = 30.0


class Replica:
    def __init__(
        self,
        index: int,
        crew: Crew,
        settings: FleetSettings,
        cluster: Cluster,
        on_state: Callable[["Replica"], None],
        on_updates: Callable[[dict[int, Update]], None],
    ) -> None:
        self.index = index
        self.crew = crew
        self.state: ReplicaState = "loading"
        self.problem: str | None = None  # the latest failure, while it recovers
        self.statistics = Statistics(Counters(), Load(), [StageCounters() for _ in crew.stages])
        self._cluster = cluster
        self._on_state = on_state
        self._on_updates = on_updates
        self._warmup_timeout = settings.warmup_timeout
        on_cpu = any(s.device == CPU or not s.host.streams for s in crew.plan.stages)
        on_cpu |= bool(crew.plan.projector and not crew.plan.projector.offload)
        self._step_timeout = settings.step_timeout or (
            _CPU_STEP_SECONDS if on_cpu else _GPU_STEP_SECONDS
        )
        self._heard = 0.0  # from the engine

    def send(self, message: Submit | Cancel) -> None:
        """Only while it is ready."""
        self._engine.send(message)

    def count_from(self, past: ReplicaStatus) -> None:
        """Go on from the counters of the replica that the model had when it was last loaded."""
        self.statistics.counters, self.crew.engine.restarts = past.counters, past.engine_restarts
        stages = zip(self.crew.stages, self.statistics.stages, past.stages, strict=False)
        for seat, counters, stage in stages:
            seat.restarts, counters.steps = stage.restarts, stage.steps
            counters.busy_seconds, counters.link_seconds = stage.busy_seconds, stage.link_seconds

    async def run(self, site: Site) -> NoReturn:
        """Raises `FleetError` if the first start fails. Later ones are tried for ever."""
        assert site.original is not None
        backoff = 0.0
        while True:
            steps = self.statistics.counters.steps
            try:
                await self.crew.fill(site.original)
                await self._run_epoch()
            except Failure as failure:
                await self._recover(failure)
            if self.statistics.counters.steps > steps:  # it did some good, so this is no crash loop
                backoff = 0.0
            await asyncio.sleep(backoff)
            backoff = min(max(2 * backoff, _FIRST_BACKOFF_SECONDS), _LONGEST_BACKOFF_SECONDS)
            await self.crew.replan(await site.rehouse(self.crew.plan))

    async def _recover(self, failure: Failure) -> None:
        log.debug("A failure in detail:", exc_info=failure)
        starting = self.state != "ready"
        if starting and failure.hang and await self.crew.unscale_queues():
            log.warning("%s. Starting again with launch queues at 1x.", failure)
        elif self.state == "loading":
            remedy = " Raise --warmup-timeout if it is only slow." if failure.hang else ""
            raise FleetError(f"{str(failure).rstrip('.')}.{remedy}") from failure
        else:
            self.problem = str(failure).rstrip(".")
            log.warning("%s. Recovering.", self.problem)
            self.statistics.load = Load()
            self._set_state("recovering")
        # A sound stage may be in the middle of a step.
        await self.crew.stand_down(failure.culprit, self._step_timeout)

    async def _run_epoch(self) -> NoReturn:
        crew, cluster, timeout = self.crew, self._cluster, self._step_timeout
        crew.enter("warm-up")
        engine = await crew.engine.call("open", cluster.network(None), timeout=timeout)
        addresses = await together(
            seat.call("open", cluster.network(plan.node), timeout=timeout)
            for seat, plan in zip(crew.stages, crew.plan.stages, strict=True)
        )
        nccl_id = b""
        if ranks := crew.topology.nccl_stages:
            nccl_id = await crew.stages[ranks[0]].call("nccl_id", timeout=self._warmup_timeout)
        next_stages = [*(each.activations for each in addresses[1:]), None]
        stages = [
            self._run_stage(seat, Wiring(engine, after, crew.topology.nccl_rank(index, nccl_id)))
            for index, (seat, after) in enumerate(zip(crew.stages, next_stages, strict=True))
        ]

        channels = Channels(cluster.network(None))
        reports: Inbox[Report] = channels.inbox(Report)
        self._engine = channels.outbox(engine)
        steps = [each.steps for each in addresses]
        spec = EpochSpec(
            crew.plan, reports.address, steps, self.statistics, self._warmup_timeout, timeout
        )
        loop = asyncio.get_running_loop()
        loop.add_reader(reports.fileno(), self._read, reports)
        try:
            await first([*stages, self._run_engine(spec), self._watch_engine(reports)])
        finally:
            loop.remove_reader(reports.fileno())
            channels.close()
        raise AssertionError("an epoch ends only by a failure")

    async def _run_stage(self, seat: Seat, wiring: Wiring) -> NoReturn:
        cause = await seat.call("run", wiring)
        raise Failure(f"{seat.name} lost its link during {seat.phase}: {cause}", None)

    async def _run_engine(self, spec: EpochSpec) -> NoReturn:
        late = await self.crew.engine.call("run", spec)
        ready = self.state == "ready"
        raise self.crew.stages[late].hang(self._step_timeout if ready else self._warmup_timeout)

    async def _watch_engine(self, reports: Inbox[Report]) -> NoReturn:
        self._heard = time.monotonic()
        while True:
            self._read(reports)  # so that a stall of our own is not held against it
            # During warm-up it is silent, and must get to name a stage that hangs.
            limit = self._step_timeout + (0 if self.state == "ready" else self._warmup_timeout)
            if time.monotonic() - self._heard > limit:
                raise self.crew.engine.hang(limit)
            await asyncio.sleep(0.25)

    def _read(self, reports: Inbox[Report]) -> None:
        for report in reports.drain():
            self._heard = time.monotonic()
            self.statistics = report.statistics
            if self.state != "ready":
                self.crew.enter("service")
                self.problem = None
                self._set_state("ready")
            self._on_updates(report.updates)

    def _set_state(self, state: ReplicaState) -> None:
        if state != self.state:
            self.state = state
            self._on_state(self)
