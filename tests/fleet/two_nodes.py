"""Two nodes, each in a network namespace of its own, joined by a cable that can be cut.

test_cluster.py runs this inside fresh user, network and process namespaces. This process's network
is the first node's.
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.fleet.client import SPELLING, Reader, complete
from tests.pictures.conftest import write_seeing_model
from tests.support import faulty
from tests.support.machines import flip_a_weight
from tests.support.models import write_model
from tests.support.server import SHARDLINE, Program, Server, wait_for
from tests.support.stacks import write_tower

FIRST, SECOND = "10.77.0.1", "10.77.0.2"
HEAD = f"{FIRST}:6379"
AS_A_JETSON = "mkdir /sys/devices/soc0 && echo Tegra > /sys/devices/soc0/family"


def shell(command):
    subprocess.run(command, shell=True, check=True)


def nodes_of(server):
    return [stage["node"] for stage in server.replicas()[0]["stages"]]


def without_a_projector_on_the_second(folder, inside):
    snapshot = folder / "hub/models--u--r/snapshots/c"
    snapshot.mkdir(parents=True)
    model = write_seeing_model(snapshot / "m-Q4_K_M.gguf")
    projector = write_tower(snapshot / "mmproj-F16.gguf", "gemma3", output=128)
    (folder / "empty").touch()
    shell(f"{inside} mount --bind {folder / 'empty'} {projector}")
    flags = ("--ray-address", HEAD, "-c", "1024", "--nodes", "2")
    options = {"command": faulty.COMMAND, "env": {"HF_HUB_CACHE": str(folder / "hub")}}

    for devices, sees in ("CUDA0,CUDA1", True), ("CUDA1", False):
        with Server("-hf", "u/r", "--offline", "-dev", devices, *flags, **options) as server:
            assert server.client.get("/props").json()["modalities"]["vision"] == sees
            assert complete(server, [1, 2, 3], 4).json()["tokens_predicted"] == 4
            assert sees or re.search(rf"take no pictures. On node .*\({SECOND}\)", server.log)
            server.process.terminate()
            assert server.process.wait(60) == 0
    named = "-m", model, "--mmproj", projector, "-dev", "CUDA1"
    with Server(*named, *flags, wait=False, **options) as server:
        assert server.process.wait(180) == 1
        assert f"({SECOND}): {projector}" in server.log


def main(folder, stack):
    os.environ |= {"RAY_AUTH_TOKEN": secrets.token_hex(16), "STEP_SECONDS": "0.02", "GPUS": "1"}
    model, other = write_model(folder / "model.gguf"), write_model(folder / "other.gguf", "qwen2")
    space = stack.enter_context(Program("unshare", "-nm", "sh", "-c", "echo made; exec sleep 999"))
    space.wait_for_log("made")
    inside = f"nsenter -n -m --wd=. -t {space.process.pid}"
    shell(f"ip link add wire0 type veth peer name wire1 netns {space.process.pid}")
    for where, ip, wire in (("", FIRST, "wire0"), (inside, SECOND, "wire1")):
        for command in (
            f"address add {ip}/24 dev {wire}",
            f"link set {wire} up",
            "link set lo up",
        ):
            shell(f"{where} ip {command}")

    def serve(devices, **options):
        flags = ("-m", model, "-dev", devices, "--ray-address", HEAD, "-c", "1024", "--nodes", "2")
        more = ("--step-timeout", "5")
        return stack.enter_context(Server(*flags, *more, command=faulty.COMMAND, **options))

    shell(f"{inside} sh -c 'mount -t tmpfs none /sys/devices && {AS_A_JETSON}'")

    # The server waits for nodes that are still to come, and names one that has another file.
    shell(f"{inside} mount --bind {other} {model}")
    early = serve("CPU,CPU", wait=False)
    stack.enter_context(Program(*SHARDLINE, "node", "--host", FIRST))
    early.wait_for_log("Waiting for nodes: 1 of 2")
    stack.enter_context(
        Program(*inside.split(), *SHARDLINE, "node", "--host", SECOND, "--join", HEAD)
    )
    assert early.process.wait(180) == 1
    assert f"({SECOND}): {model} differs from the server's file" in early.log
    shell(f"{inside} umount {model}")

    # A copy may differ where no sample looks. A true copy then serves for the rest.
    copy = folder / "copy.gguf"
    shutil.copy(model, copy)
    flip_a_weight(copy)
    shell(f"{inside} mount --bind {copy} {model}")
    flawed = serve("CPU,CPU", wait=False)
    assert flawed.process.wait(180) == 1
    assert re.search(rf"\({SECOND}\)\) .* {model} differs from the server's file", flawed.log)
    shutil.copy(model, copy)

    without_a_projector_on_the_second(folder, inside)

    # A second deployment gets the other card, and a third none, until one is given back.
    one, two = serve("gpu"), serve("gpu")
    assert sorted(nodes_of(one) + nodes_of(two)) == [FIRST, SECOND]
    three = serve("CUDA0,CUDA1", wait=False)
    three.wait_for_log("Waiting for nodes: .*reserved")
    for server in (one, two):
        server.process.terminate()
        assert server.process.wait(60) == 0
    three.wait_ready()
    assert nodes_of(three) == [FIRST, SECOND]
    assert three.replicas()[0]["stages"][0]["link"] == "socket"
    assert "it is on a Jetson" in three.log
    assert complete(three, [1, 2, 3], 4).json()["tokens_predicted"] == 4

    # A stream outlives a node that is cut off.
    server = serve("CPU,CPU")
    assert nodes_of(server) == [FIRST, SECOND]
    reader = Reader(server, [1, 2, 3], 52, **SPELLING)
    reader.wait_for_tokens(3)
    os.rename(os.environ["RAY_TMPDIR"], folder / "gone")  # at once, since Ray is writing there
    shell("ip link set wire0 down")
    reader.assert_spelled()
    assert nodes_of(server) == [FIRST, FIRST]
    # The only other card is taken, so this one must wait for a node.
    wait_for(lambda: "None has room" in three.log, "the other deployment to notice")
    assert three.client.get("/health").status_code == 503


if __name__ == "__main__":
    with ExitStack() as stack:
        main(Path(sys.argv[1]), stack)
