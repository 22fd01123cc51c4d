"""The processes of one replica: starting those that are missing, and ending those that fail."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from shardline.engine.cluster.cluster import Cluster
from shardline.engine.cluster.errors import ClusterError
from shardline.engine.cluster.original import Original
from shardline.engine.cluster.site import await_exit
from shardline.engine.engine import Engine
from shardline.engine.grammar import Vocabulary
from shardline.engine.plan import ReplicaPlan, StagePlan
from shardline.fleet.loading import load_stage
from shardline.fleet.seat import Failure, Seat
from shardline.fleet.settings import FleetSettings
from shardline.fleet.spare import Spare
from shardline.fleet.tasks import in_background, together
from shardline.fleet.topology import Topology
from shardline.worker.devices.launch_queues import LaunchQueues
from shardline.worker.devices.names import CPU
from shardline.worker.phases import Phases
from shardline.worker.stage import Stage, StageSpec

log = logging.getLogger(__name__)

# A process's start says nothing of its progress, so even a short deadline allows it this long.
_SPAWN_SECONDS = 60.0
_SPARE_SECONDS = 5.0


@dataclass(frozen=True)
class ModelSource:
    path: Path
    vocabulary: Vocabulary


class Crew:
    def __init__(
        self,
        name: str,
        plan: ReplicaPlan,
        model: ModelSource,
        settings: FleetSettings,
        cluster: Cluster,
    ) -> None:
        self.topology = Topology(plan, settings.link)
        self.engine = Seat(f"The engine of {name}")
        self.stages = [Seat("") for _ in plan.stages]
        self._name = name
        self._model = model
        self._settings = settings
        self._cluster = cluster
        self._spares: dict[int, Spare] = {}  # by stage

    @property
    def plan(self) -> ReplicaPlan:
        return self.topology.plan

    def enter(self, phase: str) -> None:
        for seat in (self.engine, *self.stages):
            seat.phase = phase

    async def fill(self, original: Original) -> None:
        """Start and load every worker that is missing."""
        self.enter("loading")
        try:
            await self._cluster.prepare()
        except ClusterError as error:
            raise Failure(f"No worker of {self._name} can start. {error}", None) from error
        missing = [index for index, stage in enumerate(self.stages) if not stage.loaded]
        starts = [self._start_stage(index, original) for index in missing]
        await together(starts if self.engine.loaded else [*starts, self._start_engine()])
        await self._choose_links()
        original.study()

    async def stand_down(self, culprit: Seat | None, timeout: float) -> None:
        """End the epoch. Workers that are sound keep their process, and with it their weights."""

        async def stop(seat: Seat) -> None:
            if seat.loaded and seat is not culprit:
                try:
                    await seat.call("stop", timeout=timeout)
                    return
                except Failure as failure:
                    log.warning("%s", failure)
            await seat.discard()

        self.enter("recovery")
        await together(map(stop, [self.engine, *self.stages]))

    def give_up_spares(self) -> None:
        for spare in self._spares.values():
            spare.give_up()

    async def disband(self) -> list[tuple[str | None, int]]:
        """Kill every worker. Returns the node and pid of each, which take a moment to end."""
        seats = [self.engine, *self.stages]
        nodes = [None, *(stage.node for stage in self.plan.stages)]
        processes = [(node, seat.pid) for node, seat in zip(nodes, seats, strict=True) if seat.pid]
        await together(spare.discard() for spare in self._spares.values())
        await together(seat.discard() for seat in seats)
        return processes

    async def replan(self, stages: list[StagePlan]) -> None:
        """Discard each stage whose process no longer fits its plan."""
        old, self.topology = self.topology, self.topology.with_stages(stages)
        for index, seat in enumerate(self.stages):
            moved = old.plan.stages[index] != stages[index]
            if moved or old.environment(index) != self.topology.environment(index):
                await seat.discard()

    async def unscale_queues(self) -> bool:
        """Set the launch queues that `auto` scaled back to 1x, if there are any."""
        plain = LaunchQueues("1x", "the start hung with scaled queues")
        stages = [
            replace(stage, launch_queues=plain)
            if stage.launch_queues and stage.launch_queues.scaled_by_auto
            else stage
            for stage in self.plan.stages
        ]
        if tuple(stages) == self.plan.stages:
            return False
        await self.replan(stages)
        return True

    async def _choose_links(self) -> None:
        lacking = []
        for index in self.topology.optional_nccl_stages:
            seat = self.stages[index]
            if problem := await seat.call("nccl_problem", timeout=self._spawn_timeout):
                log.info("%s is joined by sockets, since %s", seat.name, problem)
                lacking.append(index)
        self.topology.avoid_nccl(lacking)

    async def _start_engine(self) -> None:
        engine = self.engine
        engine.actor = await self._cluster.spawn(Engine, self._model.vocabulary)
        engine.pid = await engine.call("pid", timeout=self._spawn_timeout)
        engine.loaded = True

    async def _start_stage(self, index: int, original: Original) -> None:
        seat, plan = self.stages[index], self.plan.stages[index]
        where = f" on {self._cluster.node(plan.node)}" if self._cluster.address else ""
        seat.name = f"Stage {index} ({plan.device}{where}) of {self._name}"
        if queues := plan.launch_queues:
            log.info("%s has launch queues at %s: %s", seat.name, queues.scale, queues.reason)
        spec = StageSpec(
            self._model.path,
            self._settings.rope,
            self.plan.limits,
            index,
            index == len(self.stages) - 1,
            plan.layers,
            plan.device,
            plan.threads,
            plan.host,
            self.plan.speculation.source,
            self.plan.projector,
        )
        phases, environment = Phases(), self.topology.environment(index)
        spawn = partial(self._cluster.spawn, Stage, spec, node=plan.node, environment=environment)
        if spare := self._spares.pop(index, None):
            seat.actor = await spare.take((spec, environment), _SPARE_SECONDS)
            if seat.actor and seat.last_pid:  # The card has no room for both.
                await in_background(partial(await_exit, [seat.last_pid]))
                phases.end("the last one's end")
        seat.actor = seat.actor or await spawn()
        seat.pid = (await seat.call("progress", timeout=self._spawn_timeout)).pid
        phases.end("process")
        await load_stage(seat, original, self._settings.warmup_timeout)
        phases.end("file")
        own = await seat.call("phases", timeout=self._spawn_timeout)
        phases.seconds["file"] -= sum(own.values())
        phases.seconds |= own
        log.info("%s took %s", seat.name, phases)
        if plan.device != CPU and not self._cluster.address:
            self._spares[index] = Spare((spec, environment), spawn)
        if plan.host.matrices:
            for level, finding in await seat.call("findings", timeout=self._spawn_timeout):
                log.log(level, "%s: %s", seat.name, finding)
        seat.loaded = True

    @property
    def _spawn_timeout(self) -> float:
        return max(self._settings.warmup_timeout, _SPAWN_SECONDS)
