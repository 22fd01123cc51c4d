"""The routes that report on the server: probes, metrics and the cluster."""

from typing import Any, Literal

import msgspec
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from shardline.fleet.errors import Unavailable
from shardline.gateway.dialects.native import GenerationSettings
from shardline.gateway.generation.choice import Choice
from shardline.gateway.http.routing import Routes, json_response
from shardline.gateway.http.service import Service

_NOT_READY = {
    "loading": "Loading model",
    "recovering": "No replica is ready",
    "draining": "The server is shutting down",
}
_METRICS_TYPE = "text/plain; version=0.0.4"


class Health(msgspec.Struct):
    status: Literal["ok"]


class Progress(msgspec.Struct):
    has_next_token: bool
    n_decoded: int
    n_remain: int


class Slot(msgspec.Struct, omit_defaults=True):
    """Sequences have no fixed slots here, so the oldest ones are shown in the first slots."""

    id: int
    n_ctx: int
    is_processing: bool
    id_task: int | None = None
    params: GenerationSettings | None = None
    next_token: list[Progress] | None = None

    def show(self, choice: Choice, serial: int) -> None:
        request, made = choice.request, len(choice.tokens)
        self.is_processing, self.id_task = True, serial
        self.params = GenerationSettings.of(request.sampling, request.max_tokens)
        self.next_token = [Progress(True, made, request.max_tokens - made)]


def add_status_routes(routes: Routes, service: Service) -> None:
    fleet, settings = service.fleet, service.settings

    async def health(request: Request) -> Response:
        if fleet.state != "ready":
            raise Unavailable(_NOT_READY[fleet.state])
        return json_response(Health("ok"))

    async def alive(request: Request) -> Response:
        return json_response(Health("ok"))

    async def metrics(request: Request) -> Response:
        # Always the classic format: newer ones would escape the colon in "llamacpp:".
        return Response(generate_latest(service.registry), media_type=_METRICS_TYPE)

    async def cluster(request: Request) -> Response:
        return json_response(fleet.describe())

    async def slots(request: Request) -> Response:
        if not settings.slots:
            raise HTTPException(501, "This server was started with --no-slots")
        live = service.generator.live
        if request.query_params.get("fail_on_no_slot") and len(live) >= fleet.max_running:
            raise Unavailable("no slot available")
        places = [Slot(number, fleet.context, False) for number in range(fleet.max_running)]
        for place, (choice, serial) in zip(places, live.items(), strict=False):
            place.show(choice, serial)
        return json_response(places)

    routes.add("/health /v1/health", health, "Readiness", gives=Health, is_open=True, is_quiet=True)
    routes.add("/livez", alive, "Liveness", gives=Health, is_open=True, is_quiet=True)
    routes.add(
        "/metrics",
        metrics,
        "Prometheus metrics",
        or_text="text/plain",
        is_open=settings.public_metrics,
        is_quiet=True,
    )
    routes.add(
        "/cluster", cluster, "Replicas and their stages", gives=dict[str, Any], is_quiet=True
    )
    query = {"fail_on_no_slot": "If set, a server with no free slot answers 503."}
    routes.add("/slots", slots, "Busy and free slots", gives=list[Slot], query=query, is_quiet=True)
