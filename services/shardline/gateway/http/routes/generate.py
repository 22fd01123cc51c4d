"""The routes that run the model."""

from starlette.requests import Request
from starlette.responses import Response

from shardline.gateway.dialects.anthropic import MessagesRequest
from shardline.gateway.dialects.anthropic_reply import MessageResult
from shardline.gateway.dialects.base import Body, Origin, StreamedOverflow
from shardline.gateway.dialects.chat import ChatRequest
from shardline.gateway.dialects.chat_reply import ChatChoice
from shardline.gateway.dialects.completions import TextChoice, TextRequest
from shardline.gateway.dialects.embeddings import (
    EmbeddingList,
    EmbeddingRequest,
    NativeEmbedding,
    NativeEmbeddingRequest,
)
from shardline.gateway.dialects.gaps import encode
from shardline.gateway.dialects.infill import InfillRequest
from shardline.gateway.dialects.native import NATIVE_RESULTS, NativeRequest
from shardline.gateway.dialects.openai import Completion
from shardline.gateway.dialects.rerank import Ranking, RerankRequest, Score
from shardline.gateway.dialects.responses import ResponsesRequest
from shardline.gateway.dialects.responses_reply import ResponseResult
from shardline.gateway.generation.errors import PromptTooLong
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.prepare import Pictured, Prepared
from shardline.gateway.http.body import decode_body, is_slight, read_body
from shardline.gateway.http.census import Census
from shardline.gateway.http.delivery import Delivery
from shardline.gateway.http.desk import AUTOLOAD_QUERY, Desk
from shardline.gateway.http.exchange import Exchange
from shardline.gateway.http.presence import while_connected
from shardline.gateway.http.routing import EVENT_STREAM, Endpoint, Routes
from shardline.gateway.models.service import Service
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat
from shardline.gateway.text.checks import Check, carry_on

_STREAMING = (
    ("/v1/chat/completions /chat/completions", "Chat", ChatRequest, Completion[ChatChoice]),
    ("/v1/completions", "Complete text", TextRequest, Completion[TextChoice]),
    ("/completion /completions", "Complete text (llama-server)", NativeRequest, NATIVE_RESULTS),
    ("/infill", "Fill a gap in a file (llama-server)", InfillRequest, NATIVE_RESULTS),
    ("/v1/messages", "Chat (Anthropic)", MessagesRequest, MessageResult),
    ("/v1/responses /responses", "Chat (responses)", ResponsesRequest, ResponseResult),
)
_EMBEDDING = (
    ("/v1/embeddings", "Embed", EmbeddingRequest, EmbeddingList),
    (
        "/embedding /embeddings",
        "Embed (llama-server)",
        NativeEmbeddingRequest,
        list[NativeEmbedding],
    ),
    (
        "/v1/rerank /rerank /v1/reranking /reranking",
        "Rerank",
        RerankRequest,
        (Ranking, list[Score]),
    ),
)


def add_generating_routes(routes: Routes, desk: Desk) -> None:
    query = AUTOLOAD_QUERY if desk.catalog.library else None
    for table, events in ((_STREAMING, EVENT_STREAM), (_EMBEDDING, None)):
        for paths, summary, takes, gives in table:
            endpoint = _endpoint(desk, takes, writes_text=table is _STREAMING)
            routes.add(
                paths, endpoint, summary, takes=takes, gives=gives, or_text=events, query=query
            )
            desk.generating_routes.append(desk.settings.api_prefix + paths.split()[0])
    desk.metrics.declare(desk.generating_routes)


def _endpoint(desk: Desk, kind: type[Body], writes_text: bool) -> Endpoint:
    async def generate(request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        raw = await read_body(request, exchange.claim)
        service = await desk.running(request, await desk.named(request, raw))
        if writes_text and service.uses.is_encoder:  # before any advice on the body's fields
            raise service.uses.misuse()
        origin = Origin(exchange.id, service.model_name, service.text.tokenizer, service.uses)
        try:
            body, prepared = await _prepare(desk, service, request, raw, kind)
        except StreamedOverflow as error:
            # Codex, which names itself in this header, takes any 400 for a malformed request.
            if "originator" not in request.headers:
                raise
            exchange.interruption = "invalid"
            return Response(error.events(origin, exchange.explain(error)), media_type=EVENT_STREAM)
        del raw
        tasks = prepared.tasks
        if prepared.sketch:
            async with while_connected(request.receive):
                tasks = await service.preparer.constrain(prepared)
            exchange.claim.resize(exchange.claim.size + tasks[0].grammar_bytes)
        generation = service.generator.start(tasks, exchange.arrived_at, exchange.claim)
        exchange.choices = generation.choices
        reply = body.reply(origin, generation.choices)
        return Delivery(generation, reply, body.is_streamed, exchange, desk.writer)

    return generate


async def _prepare(
    desk: Desk, service: Service, request: Request, raw: bytearray, kind: type[Body]
) -> tuple[Body, Prepared]:
    """Also sets the request's claim to what it holds from here on."""
    exchange: Exchange = request.state.exchange
    preparer, claim = service.preparer, exchange.claim
    context = service.fleet.context
    is_small, body_bytes = is_slight(raw), claim.size

    def translate(check: Check = carry_on) -> tuple[Body, Job, Album | None]:
        body, album = decode_body(raw, kind, check), service.album()
        return body, body.job(album), album

    def prepare(pictured: Pictured | None, check: Check = carry_on) -> Prepared:
        nonlocal body_bytes
        exchange.skipped_tools = body.skipped_tools
        try:
            prepared = preparer.prepare(job, pictured, context, exchange.cache_scope, check)
        except PromptTooLong as error:
            raise body.overflow(error) from None
        if not is_small:
            is_chat = isinstance(job.prompts, Chat)
            body_bytes = _drop(body, job.prompt_field) if is_chat else body_bytes - len(raw)
        return prepared

    if is_small:
        body, job, album = translate()
        if preparer.is_quick(job) and not (album and album.sources):
            prepared = prepare(None)
            claim.resize(body_bytes + prepared.size)
            return body, prepared

    async with while_connected(request.receive):
        if not is_small:
            body, job, album = await desk.lanes.run(lambda limit: translate(limit.check), len(raw))
        pictured, negatives = await desk.read_pictures(request, service, album)
        prepared = await desk.lanes.run(lambda limit: prepare(pictured, limit.check), len(raw))
        if negatives and (sight := service.sight):
            claim.resize(claim.size + prepared.size)
            scope, develop = exchange.cache_scope, desk.darkroom.develop
            prepared = prepared.with_pixels([await develop(n, sight, scope) for n in negatives])
    claim.resize(body_bytes + prepared.size)
    return body, prepared


def _drop(body: Body, field: str) -> int:
    """Free a conversation, which no reply needs. Returns the bytes that the body still takes."""
    body.drop(field)
    census = Census()
    census.add(encode(body))
    return census.decoded_bytes
