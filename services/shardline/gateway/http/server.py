"""The listening socket, and uvicorn as the gateway runs it."""

import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from shardline.gateway.http.connection import Connection
from shardline.gateway.http.crowd import Crowd
from shardline.gateway.http.delivery import STALL_SECONDS
from shardline.gateway.http.turnstile import Turnstile

_BACKLOG = 4096  # connections
# Longer than a load balancer keeps an idle connection, so that it never reuses one as we close it.
_KEEP_ALIVE_SECONDS = 120
_UNQUEUED_CONNECTIONS = 4096  # for requests that run or upload, and for idle clients
_OWN_DESCRIPTORS = 256  # for Ray, the engines' sockets and files


def listen(host: str, port: int) -> socket.socket:
    """Raises `OSError`. The host "::" takes IPv4 clients too."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    listener = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    # Closing waits until the client has taken what was written, so the kernel must give up on it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1e3 * STALL_SECONDS))
    return listener


def connection_limit(max_queue: int) -> int:
    """Also lifts this process's soft limit on descriptors as far as that many need."""
    wanted = max_queue + _UNQUEUED_CONNECTIONS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(wanted + _OWN_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return min(wanted, max(soft - _OWN_DESCRIPTORS, soft // 4))


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, max_connections: int) -> None:
        super().__init__(
            uvicorn.Config(
                Turnstile(app),
                http=cast(Any, partial(Connection, Crowd(max_connections))),
                ws="none",
                access_log=False,
                log_config=None,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: probes must still get their answer while we drain."""
        yield
