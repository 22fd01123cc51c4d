"""Where a lost node's stages go, among nodes that are made up."""

import asyncio
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardline.engine.cluster.cluster import Node
from shardline.engine.cluster.site import Holdings, Site
from shardline.engine.plan import Plan, ReplicaPlan, StagePlan
from shardline.model.projector_source import Projector
from tests.support.machines import GIB, machine

PROJECTOR = Projector(Path("/models/mmproj.gguf"), "fingerprint", 64)


class Nodes:
    """A cluster, on whose node "bare" no file is found."""

    def __init__(self, *names):
        self.alive = list(names)

    async def nodes(self):
        return [Node(name, "10.0.0.1", name, {}) for name in self.alive]

    async def spawn(self, kind, node):
        async def call(method, *arguments):
            if method == "inventory":
                return machine()
            return "no such file" if node == "bare" else None

        return SimpleNamespace(call=call, kill=lambda: asyncio.sleep(0))


@pytest.mark.parametrize(("projector", "first"), [(PROJECTOR, "whole"), (None, "bare")])
def test_only_a_stage_with_a_tower_avoids_a_node_without_the_projector(projector, first):
    stage = StagePlan("CPU", range(1), GIB, node="lost")
    replica = ReplicaPlan((stage, replace(stage, layers=range(1, 2))), None, projector=projector)

    async def lose_the_node():
        cluster = Nodes("lost", "bare", "whole")
        site = Site(cluster, None, False, Holdings(), PROJECTOR)
        await site.place(lambda nodes: Plan((replica,), ()), 1)
        cluster.alive.remove("lost")
        return [each.node for each in await site.rehouse(replica)]

    nodes = asyncio.run(lose_the_node())
    assert nodes[0] == first and set(nodes) == {"bare", "whole"}
