import secrets
import sys
import tempfile

import pytest

from tests.fleet.client import complete
from tests.support import faulty
from tests.support.server import SHARDLINE, Program, Server, wait_for

# A cluster that is not ours: it hands out Ray's own `GPU` resource.
USERS_RAY = """
import sys, time
from shardline.engine.cluster.quiet import LOOPBACK, OBJECT_STORE_BYTES, quiet_ray
quiet_ray(LOOPBACK)
import ray
context = ray.init(
    "local", _node_ip_address=LOOPBACK, include_dashboard=False, num_cpus=0, num_gpus=2,
    resources={"TPU": 0}, object_store_memory=OBJECT_STORE_BYTES, _temp_dir=sys.argv[1],
)
class Tenant:
    def card(self):
        return ray.get_gpu_ids()[0]
tenant = ray.remote(num_cpus=0, num_gpus=1)(Tenant).remote()
print("head", context.address_info["gcs_address"], "tenant", ray.get(tenant.card.remote()))
while True:
    print("free", ray.available_resources().get("GPU", 0), flush=True)
    time.sleep(0.5)
"""


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("namespaces")
def test_two_nodes_in_separate_networks(tmp_path):
    alone = ("unshare", "-rnp", "--kill-child", "--mount-proc")
    scenario = (sys.executable, "-m", "tests.fleet.two_nodes", tmp_path)
    with Program(*alone, *scenario, env={"RAY_TMPDIR": str(tmp_path / ("long" * 30))}) as run:
        assert run.process.wait(580) == 0


def test_a_users_cluster_hands_out_its_own_gpus(model):
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "GPUS": "2"}
    with (
        tempfile.TemporaryDirectory() as short,
        Program(sys.executable, "-c", USERS_RAY, short, env=env) as ray,
    ):
        address, taken = ray.wait_for_log(r"head (\S+) tenant (\d)").groups()
        flags = ("-m", model, "-dev", "gpu", "--ray-address", address)
        with Server(*flags, env=env, command=faulty.COMMAND) as server:
            assert server.replicas()[0]["stages"][0]["device"] == f"CUDA{1 - int(taken)}"
            assert complete(server, [1], 2).status_code == 200
            assert ray.log.endswith("free 0\n")
        wait_for(lambda: ray.log.endswith("free 1.0\n"), "the card to be given back")


@pytest.mark.usefixtures("namespaces")
def test_a_node_starts_on_the_ipv6_loopback(tmp_path):
    alone = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
    env = {"RAY_AUTH_TOKEN": "secret", "RAY_TMPDIR": str(tmp_path)}
    with Program(*alone, *SHARDLINE, "node", "--host", "::1", env=env) as node:
        node.wait_for_log("part of the cluster", timeout=60)


def test_a_node_needs_a_token():
    with Program(*SHARDLINE, "node", env={"RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": ""}) as node:
        assert node.process.wait(60) == 1
        assert "set RAY_AUTH_TOKEN" in node.log
