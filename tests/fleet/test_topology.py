import pytest

from shardline.engine.plan import ReplicaPlan, StagePlan
from shardline.fleet.topology import Topology
from shardline.kernels.batch import Limits
from shardline.worker.stage import NcclRank


def topology(devices, link="auto"):
    """Devices are such as "CUDA0", or "CUDA0@b" for another node's."""
    stages = []
    for index, name in enumerate(devices.split()):
        device, _, node = name.partition("@")
        stages.append(StagePlan(device, range(index, index + 1), 0, node=node or "a"))
    return Topology(ReplicaPlan(tuple(stages), Limits(1, 1, 1, 1, 1), 1, False), link)


@pytest.mark.parametrize(
    ("devices", "link", "links"),
    [
        ("CPU CUDA0 CUDA1", "auto", ["socket", "nccl", None]),
        ("CUDA0 CUDA0", "auto", ["socket", None]),
        ("CUDA0 CUDA0@b", "auto", ["nccl", None]),
        ("CPU CUDA0 CUDA0", "nccl", ["socket", "nccl", None]),
        ("CUDA0 CUDA1", "socket", ["socket", None]),
    ],
)
def test_links(devices, link, links):
    assert topology(devices, link).links == links


def test_nccl_neighbours_have_neighbouring_ranks():
    mixed = topology("CUDA0 CUDA1 CPU CUDA2 CUDA3")
    assert [mixed.nccl_rank(index, b"id") for index in range(5)] == [
        NcclRank(b"id", 0, 4, receives=False, sends=True),
        NcclRank(b"id", 1, 4, receives=True, sends=False),
        None,
        NcclRank(b"id", 2, 4, receives=False, sends=True),
        NcclRank(b"id", 3, 4, receives=True, sends=False),
    ]


def test_only_ranks_that_share_a_card_pose_as_different_hosts():
    shared, apart = topology("CUDA0 CUDA0", "nccl"), topology("CUDA0 CUDA1")
    assert shared.environment(0)["NCCL_HOSTID"] != shared.environment(1)["NCCL_HOSTID"]
    assert "NCCL_HOSTID" not in apart.environment(0)


def test_nccl_leaves_loopback_only_between_nodes():
    assert topology("CUDA0 CUDA1").environment(0)["NCCL_SOCKET_IFNAME"] == "lo"
    assert "NCCL_SOCKET_IFNAME" not in topology("CUDA0 CUDA0@b").environment(0)


def test_a_cpu_stage_sees_no_gpu():
    assert topology("CPU CUDA0").environment(0) == {"CUDA_VISIBLE_DEVICES": ""}
