"""The life of a server's process: its port, its Ray, its signals and its drain."""

import asyncio
import gc
import json
import logging
import shlex
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any

import uvloop

from shardline.engine.cluster.cluster import Cluster, ClusterError
from shardline.engine.cluster.site import Site
from shardline.engine.plan import Plan
from shardline.fleet.crew import ModelSource
from shardline.fleet.errors import FleetError
from shardline.fleet.fleet import Fleet
from shardline.fleet.settings import FleetSettings
from shardline.fleet.tasks import first, together
from shardline.gateway.generation.constraints import Constraints
from shardline.gateway.http.app import create_app
from shardline.gateway.http.server import HttpServer, connection_limit, listen
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.model import TextModel
from shardline.model.checkpoint import Checkpoint
from shardline.worker.devices.inventory import Inventory, take_inventory

log = logging.getLogger(__name__)

Place = Callable[[Sequence[Inventory]], Plan]

_FAREWELL_SECONDS = 1  # for the error events of streams that are cut short


def serve(
    settings: FleetSettings,
    api: ApiSettings,
    checkpoint: Checkpoint,
    place: Place,
    host: str,
    port: int,
) -> int:
    """Returns the exit status. What is wrong with the model or the placement raises instead."""
    try:
        listener = listen(host, port)
    except OSError as error:
        log.error("Cannot listen on %s port %d: %s. Change --host or --port.", host, port, error)
        return 1
    with listener, ExitStack() as cleanup:
        text = TextModel.load(checkpoint, api.chat_template)
        plan = None if settings.ray_address else place([take_inventory(settings.needs_gpus)])
        constraints = Constraints(text)
        cleanup.callback(constraints.close)
        cluster = Cluster(settings.ray_address)
        fleet = Fleet(settings, ModelSource(checkpoint.path.absolute(), text.vocabulary), cluster)
        app = create_app(api, checkpoint, text, constraints, fleet)
        http = HttpServer(app, connection_limit(settings.max_queue))

        async def work() -> None:
            url = _url(listener, api)
            log.info("Listening on %s", url)
            constraints.warm()
            await cluster.start()
            site = Site(cluster, checkpoint, settings.needs_gpus)
            placed = plan or await site.place(place, settings.nodes)
            for note in placed.notes:
                log.info("%s", note)
            await together([fleet.run(placed, site), _announce(fleet, api, url)])

        return uvloop.run(_live(http, listener, fleet, cluster, work, settings))


async def _live(
    http: HttpServer,
    listener: socket.socket,
    fleet: Fleet,
    cluster: Cluster,
    work: Callable[[], Coroutine[Any, Any, None]],
    settings: FleetSettings,
) -> int:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    serving = asyncio.create_task(http.serve([listener]))

    async def drain() -> None:
        await fleet.drain()
        http.should_exit = True
        await asyncio.shield(serving)  # which waits for slow readers

    async def until_told() -> None:
        if await signals.get() == signal.SIGTERM:
            log.info("Draining for at most %g s", settings.drain_timeout)
            await first([drain(), signals.get(), asyncio.sleep(settings.drain_timeout)])

    try:
        await first([work(), until_told()])
    except (FleetError, ClusterError) as error:
        log.error("%s", error)
        return 1
    finally:
        fleet.abandon()
        http.should_exit = True
        await asyncio.wait([serving], timeout=_FAREWELL_SECONDS)
        await cluster.close()
    return 0


def _url(listener: socket.socket, api: ApiSettings) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}{api.api_prefix}"


async def _announce(fleet: Fleet, api: ApiSettings, url: str) -> None:
    await fleet.started.wait()
    gc.freeze()  # or each full collection walks the vocabulary and Ray, and stalls every stream
    route = shlex.quote(f"{url}/v1/chat/completions")
    key = ' -H "Authorization: Bearer $LLAMA_API_KEY"' if api.api_keys else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64})
    log.info("Ready. Try: curl %s%s -d %s", route, key, shlex.quote(body))
