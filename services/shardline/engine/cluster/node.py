"""`shardline node`: one machine of a token-authenticated Ray cluster, started the quiet way."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from shardline.engine.cluster.cluster import dead_part, has_token, kill_all, ray_host, wait_for_head
from shardline.engine.cluster.errors import ClusterError
from shardline.engine.cluster.folder import TempFolder
from shardline.engine.cluster.quiet import NO_ACCELERATORS, OBJECT_STORE_BYTES, quiet_ray
from shardline.worker.channels import with_port

log = logging.getLogger(__name__)

# A node offers a resource for each possible card, so that it need not look at any. Placement
# learns from the node's inventory which of them exist.
_MOST_GPUS = 16


def gpu_resource(index: int) -> str:
    """Ray's own `GPU` resource would load NVML, and cannot be asked for a given card."""
    return f"shardline-CUDA{index}"


def run_node(host: str, port: int, join: str | None) -> int:
    """Run a head on `host` and `port`, or join the head at `join`. Returns the exit status."""
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        host = ray_host(host)
        node, folder = _start(host, port, join)
        log.info("This node is part of the cluster at %s", join or with_port(host, port))
        log.error("Ray's %s has died.", _tend(node, folder))
        return 1
    except ClusterError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 0
    finally:
        kill_all(psutil.Process().children(recursive=True))


def _tend(node: Any, folder: TempFolder) -> str:
    """Keep the folder fit for new workers until a part of Ray dies. Returns that part."""
    reported = None
    while not (part := dead_part(node)):
        try:
            folder.mend()
            reported = None
        except ClusterError as error:
            if str(error) != reported:
                log.error("No worker can start on this node. %s", error)
            reported = str(error)
        time.sleep(0.5)
    return part


def _start(host: str, port: int, join: str | None) -> tuple[Any, TempFolder]:
    if not has_token():
        raise ClusterError(
            "A cluster needs the same secret on every node and server: "
            "set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH to a file that holds it."
        )
    ip = _own_address(host, 0 if join else port)
    if join:
        join, _ = asyncio.run(wait_for_head(join))
    os.environ["RAY_AUTH_MODE"] = "token"
    quiet_ray(ip)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    root = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    folder = TempFolder(Path(root, "ray").absolute())
    folder.mend()
    parameters = RayParams(
        node_ip_address=ip,
        gcs_address=join,
        gcs_server_port=None if join else port,
        num_cpus=0,
        num_gpus=0,
        resources=NO_ACCELERATORS | {gpu_resource(index): 1 for index in range(_MOST_GPUS)},
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        temp_dir=str(folder.address),
    )
    try:
        node: Any = Node(parameters, head=not join, shutdown_at_exit=False, spawn_reaper=False)
    except Exception as error:
        goal = f"join the cluster at {join}" if join else "start Ray"
        raise ClusterError(f"Cannot {goal}: {error}") from error
    folder.remember(node.get_session_dir_path())
    return node, folder


def _own_address(host: str, port: int) -> str:
    try:
        # A name with addresses of both families stands for its IPv4 one.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0])
        with socket.create_server(address, family=family) as probe:
            ip: str = probe.getsockname()[0]
    except OSError as error:
        raise ClusterError(f"Cannot listen on {host}: {error}. Change --host or --port.") from error
    if ipaddress.ip_address(ip).is_unspecified:
        raise ClusterError("--host must be the address by which other nodes reach this one.")
    return ray_host(ip)
