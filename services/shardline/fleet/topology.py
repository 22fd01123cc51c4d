"""How a replica's stages are joined, and what each one's process must find in its environment."""

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from shardline.engine.plan import ReplicaPlan, StagePlan
from shardline.worker.devices import launch_queues
from shardline.worker.devices.gpus import UUID_PREFIX
from shardline.worker.devices.names import CPU
from shardline.worker.stage import NcclRank


class Topology:
    def __init__(self, plan: ReplicaPlan, link: str) -> None:
        self.plan = plan
        self._link = link
        self.avoid_nccl(())
        # A process gets its environment before it can say whether it has NCCL.
        self._candidates = self.nccl_stages

    @property
    def optional_nccl_stages(self) -> list[int]:
        """Those that `--link auto` joins by NCCL, if they have it."""
        return self._candidates if self._link == "auto" else []

    def avoid_nccl(self, lacking: Collection[int]) -> None:
        """Join these stages to their neighbours by sockets."""
        stages = self.plan.stages
        hops = [
            "socket" if a in lacking or b in lacking else self._link_between(stages[a], stages[b])
            for a, b in pairwise(range(len(stages)))
        ]
        # How each stage passes its activations on. The last has none to pass.
        self.links = [*hops, None]
        self.nccl_stages = [
            index for index in range(len(stages)) if "nccl" in self._links_at(index)
        ]

    def nccl_rank(self, index: int, id: bytes) -> NcclRank | None:
        if index not in self.nccl_stages:
            return None
        receives, sends = (link == "nccl" for link in self._links_at(index))
        return NcclRank(id, self.nccl_stages.index(index), len(self.nccl_stages), receives, sends)

    def environment(self, index: int) -> dict[str, str]:
        stage = self.plan.stages[index]
        if stage.device == CPU:
            return {"CUDA_VISIBLE_DEVICES": ""}
        environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        if stage.gpu_uuid and stage.gpu_uuid.startswith(UUID_PREFIX):
            environment["CUDA_VISIBLE_DEVICES"] = stage.gpu_uuid
        else:  # a Jetson, whose one GPU cannot have been renumbered
            environment["CUDA_VISIBLE_DEVICES"] = stage.device.removeprefix("CUDA")
        if stage.launch_queues:
            environment[launch_queues.VARIABLE] = stage.launch_queues.scale
        if index in self._candidates:
            ranks = [self.plan.stages[each] for each in self._candidates]
            environment["NCCL_RAS_ENABLE"] = "0"  # or NCCL listens on a fixed port
            if len({rank.node for rank in ranks}) == 1:
                environment |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            # NCCL refuses two ranks on one card unless it takes them for different hosts.
            if len(set(map(_card, ranks))) < len(ranks):
                environment["NCCL_HOSTID"] = f"shardline-stage-{index}"
        return environment

    def with_stages(self, stages: list[StagePlan]) -> "Topology":
        return Topology(replace(self.plan, stages=tuple(stages)), self._link)

    def _links_at(self, index: int) -> tuple[str | None, str | None]:
        return self.links[index - 1] if index else None, self.links[index]

    def _link_between(self, sender: StagePlan, receiver: StagePlan) -> str:
        if CPU in (sender.device, receiver.device):
            return "socket"
        if self._link == "auto":  # on one card, NCCL takes milliseconds
            return "socket" if _card(sender) == _card(receiver) else "nccl"
        return self._link


def _card(stage: StagePlan) -> tuple[str | None, str]:
    return stage.node, stage.device
