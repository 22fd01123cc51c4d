"""How a replica's stages are joined, and what each one's process must find in its environment."""

from dataclasses import replace
from itertools import pairwise

from shardline.engine.plan import ReplicaPlan, StagePlan
from shardline.worker.devices import launch_queues
from shardline.worker.devices.names import CPU
from shardline.worker.stage import NcclRank


class Topology:
    def __init__(self, plan: ReplicaPlan, link: str) -> None:
        self.plan = plan
        self._link = link
        # How each stage passes its activations on. The last has none to pass.
        self.links = [*(self._link_between(*hop) for hop in pairwise(plan.stages)), None]
        self.nccl_stages = [
            index for index in range(len(plan.stages)) if "nccl" in self._links_at(index)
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
        if stage.gpu_uuid:
            environment["CUDA_VISIBLE_DEVICES"] = stage.gpu_uuid
        if stage.launch_queues:
            environment[launch_queues.VARIABLE] = stage.launch_queues.scale
        if index in self.nccl_stages:
            ranks = [self.plan.stages[each] for each in self.nccl_stages]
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
