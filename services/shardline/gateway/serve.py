"""The life of a server's process: its port, its Ray, its signals and its drain."""

import asyncio
import gc
import json
import logging
import shlex
import signal
import socket
import time
from typing import NoReturn

import psutil
import uvloop

from shardline.engine.cluster.cluster import Cluster, ClusterError
from shardline.fleet.settings import FleetSettings
from shardline.fleet.tasks import first, in_background, together
from shardline.gateway.generation.memory import share_one_heap
from shardline.gateway.http.server import HttpServer, connection_limit, listen
from shardline.gateway.models.catalog import Catalog
from shardline.gateway.models.listing import Library, Listing
from shardline.gateway.models.service import Service
from shardline.gateway.settings import ApiSettings
from shardline.worker.phases import Phases

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 1  # for the error events of streams that are cut short


def serve(
    settings: FleetSettings, api: ApiSettings, models: Listing | Library, host: str, port: int
) -> int:
    """Returns the exit status. What is wrong with the list or with an only file raises instead."""
    try:
        listener = listen(host, port)
    except OSError as error:
        log.error("Cannot listen on %s port %d: %s. Change --host or --port.", host, port, error)
        return 1
    gc.freeze()  # What is imported by now stays, and each collection would walk it.
    with listener:
        listings = models.scan() if isinstance(models, Library) else [models]
        cluster = Cluster(settings.ray_address)
        library = models if isinstance(models, Library) else None
        if library:
            share_one_heap()
        catalog = Catalog(cluster, library, settings.max_queue)
        catalog.relist(listings)
        return uvloop.run(_Server(settings, api, catalog, cluster, listener).live())


def _age() -> float:
    """Of this process."""
    since_boot: float = psutil.Process().create_time() - psutil.boot_time()
    return time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot


class _NotLoaded(Exception):
    """The log has the cause."""


class _Server:
    def __init__(
        self,
        settings: FleetSettings,
        api: ApiSettings,
        catalog: Catalog,
        cluster: Cluster,
        listener: socket.socket,
    ) -> None:
        self._settings = settings
        self._api = api
        self._catalog = catalog
        self._cluster = cluster
        self._listener = listener
        self._connections = connection_limit(settings.max_queue)
        self._http: HttpServer | None = None
        self._phases = Phases()
        self._phases.seconds["imports and flags"] = _age()
        self._serving: list[asyncio.Task[None]] = []

    async def live(self) -> int:
        signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
        try:
            return await first([self._watch_ray(), self._work(), self._until_told(signals)])
        except ClusterError as error:
            log.error("%s", error)
            return 1
        finally:
            await self._catalog.close()
            self._stop_listening()
            if self._serving:
                await asyncio.wait(self._serving, timeout=_FAREWELL_SECONDS)
            await self._cluster.close()

    def _stop_listening(self) -> None:
        if self._http:
            self._http.should_exit = True

    def _create_http(self) -> HttpServer:
        from shardline.gateway.http.app import create_app

        return HttpServer(create_app(self._api, self._catalog), self._connections)

    async def _watch_ray(self) -> NoReturn:
        started = time.monotonic()
        await self._cluster.start()
        log.info("Ray took %.2f s", time.monotonic() - started)
        while not (name := self._cluster.lost_part()):
            await asyncio.sleep(0.5)
        raise ClusterError(f"Ray's {name} has died, so no worker could be replaced.")

    async def _work(self) -> int:
        """Returns only if the server's only model does not load."""
        catalog, only, phases = self._catalog, self._catalog.only, self._phases
        if not self._settings.ray_address:  # Sharing the GIL with this would hold up its processes.
            await self._cluster.imported.wait()
            phases.end("importing Ray")
        if only:
            await only.open()  # All its routes count on that.
            phases.end("tokenizer")

        async def listen_soon() -> None:
            if only and not self._settings.ray_address:  # Workers wait for a plan, not for HTTP.
                await only.is_placed.wait()
                phases.end("plan")
            self._http = await in_background(self._create_http)
            self._serving.append(asyncio.create_task(self._http.serve([self._listener])))
            log.info("Listening on %s", self._url)
            phases.end("HTTP")

        async def load() -> None:
            wanted = [each for each in catalog.models.values() if each.listing.load_on_startup]
            await together(map(catalog.settled, wanted))
            if only and only.failure:
                raise _NotLoaded

        try:
            await together([listen_soon(), load()])
        except _NotLoaded:
            return 1
        await self._cluster.started.wait()
        phases.end("waiting for workers")
        log.info("The start took %s", phases)
        catalog.is_started = True
        if not catalog.is_draining:
            self._announce()
        return await asyncio.Future[int]()

    async def _until_told(self, signals: asyncio.Queue[signal.Signals]) -> int:
        async def drain() -> None:
            await self._catalog.drain()
            self._stop_listening()
            await asyncio.shield(asyncio.gather(*self._serving))  # which waits for slow readers

        if await signals.get() == signal.SIGTERM:
            seconds = self._settings.drain_timeout
            log.info("Draining for at most %g s", seconds)
            await first([drain(), signals.get(), asyncio.sleep(seconds)])
        return 0

    @property
    def _url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}{self._api.api_prefix}"

    def _announce(self) -> None:
        path, body = _example(self._catalog.only.service if self._catalog.only else None)
        route = shlex.quote(self._url + path)
        key = ' -H "Authorization: Bearer $LLAMA_API_KEY"' if self._api.api_keys else ""
        model = {} if self._catalog.only else {"model": next(iter(self._catalog.models), "NAME")}
        log.info("Ready. Try: curl %s%s -d %s", route, key, shlex.quote(json.dumps(model | body)))


def _example(service: Service | None) -> tuple[str, dict[str, object]]:
    """A request of the kind that the model is for."""
    if service and service.uses.ranker:
        return "/v1/rerank", {"query": "Hello", "documents": ["Hi", "Rain"]}
    if service and service.uses.is_encoder:
        has_one = service.uses.embedding_pooling != "none"
        return "/v1/embeddings" if has_one else "/embedding", {"input": "Hello"}
    chat = [{"role": "user", "content": "Hello"}]
    return "/v1/chat/completions", {"messages": chat, "max_tokens": 64}
