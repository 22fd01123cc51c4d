"""A connection to Ray: a private one on loopback, or the cluster at an address."""

import asyncio
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import zmq

from shardline.engine.cluster.actor import Actor
from shardline.engine.cluster.quiet import LOOPBACK, NO_ACCELERATORS, OBJECT_STORE_BYTES, quiet_ray
from shardline.worker.channels import Network

log = logging.getLogger(__name__)
T = TypeVar("T")

_ACTOR_THREADS = 4  # a long `run` or `load` must leave room for `stop` and `progress`


class ClusterError(Exception):
    """Its message is whole."""


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    host: str
    resources: Mapping[str, float]

    def __str__(self) -> str:
        return f"{self.host} ({self.ip})"


class Cluster:
    def __init__(self, address: str | None) -> None:
        self.address = address
        self._folder = tempfile.TemporaryDirectory(prefix="shardline-", ignore_cleanup_errors=True)
        self._keys = zmq.curve_keypair()
        self._known: dict[str, Node] = {}
        # Ray's processes die with the thread that started them, so this one lives as long as we do.
        self._thread = ThreadPoolExecutor(1, "ray")
        self._ray: Any = None
        self.here = ""  # this process's node

    async def start(self) -> None:
        node_ip = await wait_for_head(self.address) if self.address else LOOPBACK
        await self._on_thread(lambda: self._start(node_ip))
        await self.nodes()

    async def close(self) -> None:
        """Leaves no process behind that this one started."""
        await self._on_thread(self._close)

    def node(self, id: str | None) -> Node:
        return self._known[id or self.here]

    def network(self, node: str | None) -> Network:
        if self.address is None:
            return Network(folder=self._folder.name)
        return Network(host=self.node(node).ip, keys=self._keys)

    async def nodes(self) -> list[Node]:
        """Those alive: this one, and then the others by address."""
        nodes = [
            Node(
                row["NodeID"],
                row["NodeManagerAddress"],
                row["NodeManagerHostname"],
                row["Resources"],
            )
            for row in await self._on_thread(self._ray.nodes)
            if row["Alive"]
        ]
        self._known.update((node.id, node) for node in nodes)
        return sorted(nodes, key=lambda node: (node.id != self.here, node.ip))

    async def unclaimed(self, node: Node) -> Mapping[str, float]:
        """The node's resources that nobody holds, as of a moment ago."""
        from ray._private.state import available_resources_per_node

        resources: Mapping[str, float] = (await self._on_thread(available_resources_per_node)).get(
            node.id, {}
        )
        return resources

    async def spawn(
        self,
        kind: type,
        *arguments: object,
        node: str | None = None,
        environment: Mapping[str, str] | None = None,
        **claims: object,
    ) -> Actor:
        """Start `kind(*arguments)` in a new process, which has `environment` from the start."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options = {
            "num_cpus": 0,
            "max_concurrency": _ACTOR_THREADS,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node or self.here, soft=False),
            "runtime_env": {"env_vars": dict(environment)} if environment else None,
            **claims,
        }
        create = self._ray.remote(kind).options(**options).remote
        return Actor(await self._on_thread(lambda: create(*arguments)))

    def lost_part(self) -> str | None:
        """Of our private Ray. When a cluster's head is lost, Ray itself ends this process."""
        return dead_part(self._ray._private.worker._global_node)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _start(self, node_ip: str) -> None:
        if self.address is None:
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
            options = {
                "address": "local",
                "include_dashboard": False,
                "num_cpus": 0,
                "num_gpus": 0,  # or Ray loads NVML
                "resources": NO_ACCELERATORS,
                "object_store_memory": OBJECT_STORE_BYTES,
                "_temp_dir": self._folder.name,
            }
        else:
            if has_token():
                os.environ.setdefault("RAY_AUTH_MODE", "token")
            options = {"address": self.address}
        quiet_ray(node_ip)
        import ray

        self._ray = ray
        try:
            self._ray.init(_node_ip_address=node_ip, logging_level=logging.ERROR, **options)
        except Exception as error:
            if self.address is None:
                raise ClusterError(f"Cannot start Ray: {error}") from error
            raise ClusterError(
                f"Cannot join the Ray cluster at {self.address} from {node_ip}. The server must "
                f"run on one of its nodes, with the same token and Ray version. Ray says: {error}"
            ) from error
        self.here = ray.get_runtime_context().get_node_id()

    def _close(self) -> None:
        processes = psutil.Process().children(recursive=True)
        if self._ray:
            self._ray.shutdown()
        kill_all(processes)
        self._folder.cleanup()


def dead_part(node: Any) -> str | None:
    """A process that has died, of those without which a Ray node cannot go on."""
    dead: set[str] = {name for name, _ in node.dead_processes()}
    return min(dead & {"gcs_server", "raylet"}, default=None)


def kill_all(processes: list[psutil.Process]) -> None:
    """Left to Ray, its agents would linger for a minute, and a frozen stage for ever."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def has_token() -> bool:
    return bool(os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"))


async def wait_for_head(address: str) -> str:
    """Returns the IP address by which this machine reaches it."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ClusterError(f"A Ray address is HOST:PORT, not {address!r}.")
    announced = False
    while True:
        try:
            connection = await asyncio.to_thread(socket.create_connection, (host, int(port)), 2)
        except OSError as error:
            if not announced:
                log.info("Waiting for the Ray head at %s (%s)", address, error)
            announced = True
            await asyncio.sleep(0.5)
        else:
            with connection:
                return str(connection.getsockname()[0])
