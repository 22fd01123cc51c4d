"""What all routes share: the choice of a request's model, and of where its slow parts run."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector
from starlette.requests import Request

from shardline.gateway.generation.darkroom import Darkroom, Negative
from shardline.gateway.generation.lanes import Lane, Lanes
from shardline.gateway.generation.memory import Memory, return_large_blocks
from shardline.gateway.generation.prepare import Pictured
from shardline.gateway.http.body import decode_body
from shardline.gateway.http.exchange import Exchange
from shardline.gateway.http.presence import while_connected
from shardline.gateway.metrics.requests import RequestMetrics
from shardline.gateway.models.catalog import Catalog
from shardline.gateway.models.model import Model
from shardline.gateway.models.service import Service
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.album import Album

MODEL_QUERY = {"model": "With several models, the one that is meant."}
AUTOLOAD_QUERY = {"autoload": "true or false: whether a model that is not loaded gets loaded."}
_INLINE_BODY_BYTES = 64 << 10


class Named(msgspec.Struct):
    model: str | None = None


class Desk:
    def __init__(self, settings: ApiSettings, catalog: Catalog) -> None:
        self.settings = settings
        self.catalog = catalog

        self.process = ProcessCollector(registry=None)
        self.registry = CollectorRegistry()  # of the requests that reached no model
        self.metrics = catalog.only.metrics if catalog.only else RequestMetrics(self.registry)
        self.generating_routes: list[str] = []

        self.memory = Memory()
        return_large_blocks()
        # Every busy thread competes with the event loop for the GIL, so there are few.
        self.lanes = Lanes(
            Lane("prepare", threads=3, max_bytes=256 << 10, seconds=0.1),
            Lane("prepare-long", threads=1, max_bytes=2 << 20, seconds=0.5),
            Lane("prepare-costly", threads=1, max_bytes=math.inf, seconds=math.inf),
        )
        self.darkroom = Darkroom()
        self.writer = ThreadPoolExecutor(1, "write")  # of long replies, a slice of each in turn
        # The loop takes the GIL anew for each socket that is ready. At the default of 5 ms a
        # turn, one busy thread and 64 streams would hold a probe up for 300 ms.
        sys.setswitchinterval(0.0002)

    def queried(self, request: Request) -> Model | None:
        """The model that a GET is about, or None if it is about a server of several."""
        name = request.query_params.get("model")
        return self.catalog.find(name) if name else self.catalog.only

    async def named(self, request: Request, body: bytearray) -> Model:
        """The model that a POST is for."""
        if model := self.catalog.only:
            return model
        if len(body) <= _INLINE_BODY_BYTES:
            named = decode_body(body, Named)
        else:
            async with while_connected(request.receive):
                named = await self.lanes.run(lambda a: decode_body(body, Named, a.check), len(body))
        model = self.catalog.find(named.model or request.query_params.get("model"))
        if not model.metrics.is_declared:
            model.metrics.declare(self.generating_routes)
        exchange: Exchange = request.state.exchange
        exchange.model, exchange.metrics = model.name, model.metrics
        return model

    async def running(self, request: Request, model: Model) -> Service:
        """Waits until the model is loaded, and keeps it so until the request has ended."""
        catalog = self.catalog
        if not catalog.try_enter(model):
            default = "true" if catalog.library and catalog.library.autoload else "false"
            autoload = (request.query_params.get("autoload") or default) in ("true", "1")
            async with while_connected(request.receive):
                await catalog.wait(model, autoload)
        request.state.exchange.on_end = lambda: catalog.residency.leave(model)
        assert model.service is not None
        return model.service

    async def read_pictures(
        self, request: Request, service: Service, album: Album | None
    ) -> tuple[Pictured | None, list[Negative]]:
        """Fetch them, and read their headers."""
        if album is None or service.sight is None:
            return None, []
        negatives = await self.darkroom.read(album, service.sight, request.state.exchange.claim)
        return Pictured(album, [each.layout for each in negatives]), negatives

    async def opened(self, request: Request, model: Model) -> Service:
        """For what needs no worker, and so neither wakes a model nor keeps it awake."""
        if model.service and (self.catalog.only or model.status != "loading"):
            return model.service
        return await self.running(request, model)
