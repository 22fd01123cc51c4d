"""One model's life in the gateway: opening its file, placing it, and its workers."""

import asyncio
import gc
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NoReturn

from prometheus_client import CollectorRegistry

from shardline.engine.cluster.cluster import Cluster
from shardline.engine.cluster.errors import ClusterError
from shardline.engine.cluster.site import Holdings, Site
from shardline.engine.placement.errors import PlacementError
from shardline.engine.plan import Plan
from shardline.fleet.budget import Budget
from shardline.fleet.crew import ModelSource
from shardline.fleet.errors import FleetError
from shardline.fleet.fleet import Fleet
from shardline.fleet.residency import Guest, Status
from shardline.fleet.status import FleetStatus
from shardline.fleet.tasks import in_background
from shardline.gateway.generation.constraints import Constraints
from shardline.gateway.generation.memory import return_free_memory
from shardline.gateway.metrics.fleet import FleetCollector
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.models.listing import Launch, Listing, ListingError
from shardline.gateway.models.service import Service
from shardline.gateway.text.model import TextModel
from shardline.model.errors import ModelError
from shardline.worker.devices.inventory import Inventory, take_inventory

log = logging.getLogger(__name__)

_EXPECTED = (ClusterError, FleetError, ListingError, ModelError, PlacementError)


@dataclass(frozen=True)
class House:
    """What all models share."""

    cluster: Cluster
    holdings: Holdings
    budget: Budget
    is_single: bool  # whether the server was started with one model
    places: Callable[[], int]  # how many models may be loaded at once
    announce: Callable[["Model"], None]


class _NoRoom(Exception):
    def __init__(self, leavers: Sequence[Guest]) -> None:
        self.leavers = leavers


class Model(Guest):
    def __init__(self, listing: Listing, house: House) -> None:
        super().__init__(listing.sleep_seconds, listing.stop_seconds)
        self.listing = listing
        self.name = listing.name
        self.service: Service | None = None  # from `open` to `close`, so also while it sleeps
        self.plan: Plan | None = None  # while it holds memory
        self.progress = 0.0  # of its load
        self.registry = CollectorRegistry()
        self.metrics = RequestMetrics(self.registry)
        self.registry.register(FleetCollector(self.statistics))
        self.is_placed = asyncio.Event()  # set for good by its first plan
        self._house = house
        self._past = FleetStatus((), 0, 0, 0)  # so that counters run on from one stay to the next
        self._placing: tuple[Launch, Site] | None = None

    @property
    def shown_status(self) -> Status:
        """A server's only model is never closed, so after a failed waking it still sleeps."""
        return "sleeping" if self.status == "unloaded" and self.service else self.status

    def statistics(self) -> FleetStatus:
        status = self.service.fleet.statistics() if self.service else self._past
        return replace(status, queued=status.queued + len(self.waiters))

    async def open(self) -> None:
        if self.service is None:
            if not self._house.is_single:
                log.info("Loading %s", self.name)
            self.service, self._placing = await in_background(self._open)

    async def fit(self, others: Sequence[Guest], surplus: int) -> Sequence[Guest]:
        assert self.service and self._placing
        (launch, site), house = self._placing, self._house
        held: dict[Guest, Plan] = {
            each: each.plan for each in others if isinstance(each, Model) and each.plan
        }
        places = max(house.places() - len(others), 1)

        def choose(nodes: Sequence[Inventory]) -> Plan:
            try:
                outcome = house.budget.fit(launch.place, nodes, held, others[:surplus], places)
            except PlacementError as error:
                if house.is_single and not self.loads:
                    raise  # which on a cluster waits for further nodes
                raise ListingError(str(error)) from error  # no other model waits for those
            if not isinstance(outcome, Plan):
                raise _NoRoom(outcome)
            launch.report(outcome, nodes)
            return outcome

        try:
            if launch.fleet.ray_address:
                await house.cluster.started.wait()
                self.plan = await site.place(choose, launch.fleet.nodes)
            else:
                with_gpus = launch.fleet.needs_gpus
                self.plan = await in_background(lambda: choose([take_inventory(with_gpus)]))
        except _NoRoom as lack:
            return lack.leavers
        self.service.has_projector = self.plan.replicas[0].projector is not None
        self.is_placed.set()
        for note in self.plan.notes:
            log.info("%s", note)
        return ()

    async def run(self) -> NoReturn:
        assert self.service and self._placing and self.plan
        await self.service.fleet.run(self.plan, self._placing[1], self._advance, self.ready)

    async def stop(self) -> None:
        assert self.service and self._placing
        await self.service.fleet.stop(self._placing[1])
        await asyncio.to_thread(self.service.constraints.close)
        self.plan, self.progress = None, 0.0

    async def close(self) -> None:
        if self.service is None or self._house.is_single:
            return
        self._past, constraints = self.service.fleet.statistics(), self.service.constraints
        if self._placing and (original := self._placing[1].original):
            original.close()
        self.service = self._placing = original = None
        await asyncio.to_thread(constraints.close)
        del constraints
        return_free_memory()

    def explain(self, error: Exception) -> str:
        cause = str(error)
        if not isinstance(error, _EXPECTED):
            log.error("Loading %s failed unexpectedly", self.name, exc_info=error)
            cause = "an internal error; the server's log has the cause"
        is_fatal = self._house.is_single and not self.loads
        failure = cause if is_fatal else f"The model {self.name} failed to load: {cause}"
        log.error("%s", failure)
        return failure

    def announce(self) -> None:
        is_first = self._house.is_single and self.loads < 2
        if self.status == "loaded" and self.service:
            self.service.constraints.warm()
            gc.freeze()  # or each full collection walks the vocabulary and Ray, and stalls streams
            if not is_first:
                log.info("Loaded %s in %.1f s", self.name, self.load_seconds)
        elif self.status == "sleeping":
            log.info("%s sleeps, after %g s without a request", self.name, self.sleep_seconds)
        elif self.status == "unloaded" and not self.failure and not self._house.is_single:
            log.info("Unloaded %s", self.name)
        self._house.announce(self)

    def _advance(self, share: float) -> None:
        self.progress = share
        if self.status == "loading":
            self._house.announce(self)

    def _open(self) -> tuple[Service, tuple[Launch, Site]]:
        launch, house = self.listing.open(), self._house
        checkpoint = launch.checkpoint
        text = TextModel.load(checkpoint, launch.api.chat_template)
        source = ModelSource(checkpoint.path.absolute(), text.vocabulary)
        name = None if house.is_single else self.name
        fleet = Fleet(launch.fleet, source, house.cluster, name, self._past)
        site = Site(
            house.cluster, checkpoint, launch.fleet.needs_gpus, house.holdings, launch.projector
        )
        with ExitStack() as unless_sound:
            constraints = Constraints(text)
            unless_sound.callback(constraints.close)
            service = Service(
                launch.api, checkpoint, text, constraints, fleet, self.metrics, launch.geometry
            )
            unless_sound.pop_all()
        return service, (launch, site)
