"""Finds room on a shared cluster: it surveys nodes, reserves GPUs, and replaces lost nodes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil

from shardline.engine.cluster.actor import Actor, ActorError
from shardline.engine.cluster.cluster import Cluster, Node
from shardline.engine.cluster.errors import ClusterError
from shardline.engine.cluster.node import gpu_resource
from shardline.engine.cluster.original import Original
from shardline.engine.placement.errors import PlacementError
from shardline.engine.plan import Plan, ReplicaPlan, StagePlan
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError
from shardline.model.projector_source import Projector
from shardline.worker.devices.gpus import Gpu
from shardline.worker.devices.inventory import Inventory, take_inventory
from shardline.worker.devices.launch_queues import LaunchQueues
from shardline.worker.devices.names import CPU

log = logging.getLogger(__name__)
T = TypeVar("T")

_RETRY_SECONDS = 1.0
_TRIES_PER_LINE = 10
_PROBE_SECONDS = 60.0
_EXIT_SECONDS = 30.0


def await_exit(pids: Sequence[int]) -> None:
    """Until these killed processes of this machine have given back their memory."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)


class Probe:
    """Runs on a node to look at it. One that holds a GPU's resource stays, as its reservation."""

    def inventory(self, with_gpus: bool) -> Inventory:
        return take_inventory(with_gpus)

    def check_model(self, path: Path, fingerprint: str) -> str | None:
        """What is wrong with this node's copy."""
        try:
            same = Checkpoint.open(path).fingerprint == fingerprint
        except ModelError as error:
            return str(error)
        return None if same else f"{ModelError.not_original(path)}."

    def await_exit(self, pids: Sequence[int]) -> None:
        await_exit(pids)


class _NotYet(Exception):
    """A node that is still to come could change this."""


@dataclass
class Holdings:
    """What all of a server's models have on the cluster."""

    stages: dict["Site", list[StagePlan]] = field(default_factory=dict)  # of all replicas
    reserved: dict[tuple[str | None, str], Actor] = field(default_factory=dict)  # by node, device
    surveying: asyncio.Lock = field(default_factory=asyncio.Lock)


class Site:
    """One model's view of the cluster."""

    def __init__(
        self,
        cluster: Cluster,
        checkpoint: Checkpoint | None,
        with_gpus: bool,
        holdings: Holdings,
        projector: Projector | None = None,
    ) -> None:
        self._cluster = cluster
        self._projector = projector
        self.original = Original(checkpoint) if checkpoint else None
        self._with_gpus = with_gpus
        self._stages = holdings.stages
        self._reserved = holdings.reserved
        self._surveying = holdings.surveying

    async def inventories(self, nodes: int) -> list[Inventory]:
        surveys = await self._until_done(partial(self._survey_all, nodes))
        return [inventory for inventory, _ in surveys]

    async def place(self, place: Callable[[Sequence[Inventory]], Plan], nodes: int) -> Plan:
        async def attempt() -> Plan:
            surveys = await self._survey_all(nodes)
            try:
                plan = await asyncio.to_thread(place, [inventory for inventory, _ in surveys])
            except PlacementError as error:
                raise _NotYet(str(error)) from error
            stages = [stage for replica in plan.replicas for stage in replica.stages]
            towers = {replica.stages[0].node for replica in plan.replicas if replica.projector}
            for inventory, problem in surveys:
                if problem and any(stage.node == inventory.node for stage in stages):
                    raise ClusterError(problem)
                if inventory.projector_problem and inventory.node in towers:
                    raise ClusterError(inventory.projector_problem)
            self._stages[self] = stages
            return plan

        return await self._until_done(attempt)

    async def rehouse(self, replica: ReplicaPlan) -> list[StagePlan]:
        """Its stages, but those of a lost node on another, as soon as one has room."""
        tower = replica.stages[0] if replica.projector else None
        return [
            await self._until_done(partial(self._rehouse, stage, stage is tower))
            for stage in replica.stages
        ]

    async def vacate(self, processes: Sequence[tuple[str | None, int]]) -> None:
        """Wait until these killed processes have ended, and give up the GPUs that no model uses."""
        for node in {node for node, _ in processes}:
            pids = [pid for where, pid in processes if where == node]
            if not self._cluster.address:
                await asyncio.to_thread(await_exit, pids)
            elif node:
                probe = await self._cluster.spawn(Probe, node=node)
                with suppress(ActorError, TimeoutError):  # They have ended with their node.
                    await asyncio.wait_for(probe.call("await_exit", pids), _PROBE_SECONDS)
                await probe.kill()
        async with self._surveying:
            self._stages.pop(self, None)
            await self._release_unused()

    @property
    def _planned(self) -> list[StagePlan]:
        return [stage for stages in self._stages.values() for stage in stages]

    async def _rehouse(self, stage: StagePlan, has_tower: bool) -> StagePlan:
        alive = await self._cluster.nodes()
        if stage.node is None or any(node.id == stage.node for node in alive):
            return stage
        problems = []
        for node in sorted(alive, key=self._planned_bytes):
            inventory, problem = await self._survey(node)
            if has_tower:
                problem = problem or inventory.projector_problem
            if problem:
                problems.append(problem)
            elif moved := self._fit(stage, inventory, self._planned_bytes(node)):
                log.info("Moving a stage to %s on %s", moved.device, node)
                own = self._stages[self]
                own[own.index(stage)] = moved
                return moved
        lost = self._cluster.node(stage.node)
        raise _NotYet(" ".join([f"None has room for the stage that {lost} ran.", *problems]))

    def _planned_bytes(self, node: Node) -> int:
        return sum(s.memory_bytes + s.host_bytes for s in self._planned if s.node == node.id)

    def _fit(self, stage: StagePlan, inventory: Inventory, planned: int) -> StagePlan | None:
        # Mapped weights and untouched pages count as available, so go by the plan as well.
        host_bytes = min(inventory.available_bytes, inventory.total_bytes - planned)
        stage = replace(stage, node=inventory.node, threads=min(stage.threads, inventory.threads))
        if stage.device == CPU:
            return stage if stage.memory_bytes <= host_bytes else None
        if stage.host_bytes > max(host_bytes, 0):
            return None
        queues = stage.launch_queues
        if inventory.tegra and queues and queues.scaled_by_auto:
            queues = LaunchQueues("1x", f"never scaled on a Jetson: {inventory.tegra}")
        for gpu in inventory.gpus:
            free = host_bytes - stage.host_bytes if gpu.free_bytes is None else gpu.free_bytes
            if not gpu.problem and stage.memory_bytes <= free:
                return replace(stage, device=gpu.device, gpu_uuid=gpu.uuid, launch_queues=queues)
        return None

    async def _until_done(self, attempt: Callable[[], Awaitable[T]]) -> T:
        tries = 0
        while True:
            async with self._surveying:
                try:
                    return await attempt()
                except (_NotYet, ActorError, TimeoutError) as error:
                    reason = str(error) if isinstance(error, _NotYet) else "One does not answer."
                finally:
                    await self._release_unused()
            if tries % _TRIES_PER_LINE == 0:
                log.info("Waiting for nodes: %s", reason)
            tries += 1
            await asyncio.sleep(_RETRY_SECONDS)

    async def _survey_all(self, nodes: int) -> list[tuple[Inventory, str | None]]:
        alive = await self._cluster.nodes()
        if len(alive) < nodes:
            raise _NotYet(f"{len(alive)} of {nodes} have joined.")
        return await asyncio.gather(*map(self._survey, alive))

    async def _survey(self, node: Node) -> tuple[Inventory, str | None]:
        """Reserves every GPU that is free. Returns too what is wrong with the node's model file."""
        probe = await self._cluster.spawn(Probe, node=node.id)

        async def check(file: Original | Projector | None) -> str | None:
            problem = file and await probe.call("check_model", file.path, file.fingerprint)
            return f"On node {node}: {problem}" if problem else None

        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                inventory: Inventory = await probe.call("inventory", self._with_gpus)
                problem = await check(self.original)
                inventory = replace(inventory, projector_problem=await check(self._projector))
                held = await self._reserve(node, inventory.gpus)
        finally:
            await probe.kill()
        # Models share a card by their common plan. A model's own stages are apart by design.
        own = {(stage.node, stage.device) for stage in self._stages.get(self, ())}
        shared = {(stage.node, stage.device) for stage in self._planned} - own
        held += [gpu for gpu in inventory.gpus if (node.id, gpu.device) in shared]
        gpus = tuple(
            gpu if gpu.problem or gpu in held else replace(gpu, problem="it is reserved in Ray")
            for gpu in inventory.gpus
        )
        return replace(inventory, node=node.id, gpus=gpus), problem

    async def _reserve(self, node: Node, gpus: Sequence[Gpu]) -> list[Gpu]:
        if not gpus:
            return []
        unclaimed = await self._cluster.unclaimed(node)
        if gpu_resource(gpus[0].index) in node.resources:  # one of `shardline node`'s
            claims = [
                self._claim(node, gpu) for gpu in gpus if gpu_resource(gpu.index) in unclaimed
            ]
        else:
            claims = [self._claim_any(node, gpus) for _ in range(int(unclaimed.get("GPU", 0)))]
        return await asyncio.gather(*claims)

    async def _claim(self, node: Node, gpu: Gpu) -> Gpu:
        holder = await self._cluster.spawn(
            Probe, node=node.id, resources={gpu_resource(gpu.index): 1}
        )
        await holder.call("inventory", False)
        self._reserved[node.id, gpu.device] = holder
        return gpu

    async def _claim_any(self, node: Node, gpus: Sequence[Gpu]) -> Gpu:
        """Ray chooses the card, and shows the holder no other."""
        holder = await self._cluster.spawn(Probe, node=node.id, num_gpus=1)
        visible = {gpu.uuid for gpu in (await holder.call("inventory", True)).gpus}
        gpu = next((gpu for gpu in gpus if gpu.uuid in visible), None)
        if gpu is None:
            raise _NotYet(f"{node} hands out a GPU that NVML does not list.")
        self._reserved[node.id, gpu.device] = holder
        return gpu

    async def _release_unused(self) -> None:
        used = {(stage.node, stage.device) for stage in self._planned}
        for card in self._reserved.keys() - used:
            await self._reserved.pop(card).kill()


def survey(address: str, nodes: int, with_gpus: bool) -> list[Inventory]:
    """What placement would find on a cluster now. Nothing stays reserved."""

    async def visit() -> list[Inventory]:
        cluster = Cluster(address)
        try:
            await cluster.start()
            return await Site(cluster, None, with_gpus, Holdings()).inventories(nodes)
        finally:
            await cluster.close()

    return asyncio.run(visit())
