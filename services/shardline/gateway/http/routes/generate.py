"""The routes that run the model."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from shardline.gateway.dialects.anthropic import MessageResult, MessagesRequest
from shardline.gateway.dialects.base import Body, Origin
from shardline.gateway.dialects.chat import ChatChoice, ChatRequest
from shardline.gateway.dialects.completions import TextChoice, TextRequest
from shardline.gateway.dialects.embeddings import (
    EmbeddingList,
    EmbeddingRequest,
    NativeEmbedding,
    NativeEmbeddingRequest,
)
from shardline.gateway.dialects.native import NATIVE_RESULTS, NativeRequest
from shardline.gateway.dialects.openai import Completion
from shardline.gateway.dialects.responses import ResponsesRequest
from shardline.gateway.dialects.responses_reply import ResponseResult
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.prepare import Task
from shardline.gateway.http.body import decode_body, read_body
from shardline.gateway.http.delivery import Delivery
from shardline.gateway.http.exchange import Exchange
from shardline.gateway.http.routing import EVENT_STREAM, Endpoint, Routes
from shardline.gateway.http.service import Service
from shardline.gateway.text.chat import Chat

# Up to this size, a plain prompt is prepared in less time than a thread takes to start on it.
_INLINE_BODY_BYTES = 8 << 10

_STREAMING = (
    ("/v1/chat/completions /chat/completions", "Chat", ChatRequest, Completion[ChatChoice]),
    ("/v1/completions", "Complete text", TextRequest, Completion[TextChoice]),
    ("/completion /completions", "Complete text (llama-server)", NativeRequest, NATIVE_RESULTS),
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
)


def add_generating_routes(routes: Routes, service: Service) -> None:
    for table, events in ((_STREAMING, EVENT_STREAM), (_EMBEDDING, None)):
        for paths, summary, takes, gives in table:
            endpoint = _endpoint(service, takes)
            routes.add(paths, endpoint, summary, takes=takes, gives=gives, or_text=events)
            service.metrics.declare(service.settings.api_prefix + paths.split()[0])


def _endpoint(service: Service, kind: type[Body]) -> Endpoint:
    async def generate(request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        body, tasks = await _prepare(service, await read_body(request), kind, exchange.cache_scope)
        generation = service.generator.start(tasks, exchange.arrived_at)
        exchange.choices = generation.choices
        origin = Origin(exchange.id, service.model_name, service.text.tokenizer)
        reply = body.reply(origin, generation.choices)
        return Delivery(generation, reply, body.is_streamed, exchange)

    return generate


async def _prepare(
    service: Service, raw: bytearray, kind: type[Body], cache_scope: bytes
) -> tuple[Body, list[Task]]:
    def translate() -> tuple[Body, Job]:
        body = decode_body(raw, kind)
        return body, body.job()

    is_small = len(raw) <= _INLINE_BODY_BYTES
    body, job = translate() if is_small else await service.in_thread(translate, len(raw))
    prepare = partial(service.preparer.prepare, job, service.fleet.context, cache_scope)
    # However short they are, templates and grammars may take long.
    if is_small and service.preparer.shape(job) is None and not isinstance(job.prompts, Chat):
        return body, prepare()
    return body, await service.in_thread(prepare, len(raw))
