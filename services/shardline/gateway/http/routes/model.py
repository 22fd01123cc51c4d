"""The routes that describe the models and the server's defaults."""

from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from shardline.fleet.residency import Status
from shardline.gateway.dialects.native import GenerationSettings
from shardline.gateway.http.desk import AUTOLOAD_QUERY, MODEL_QUERY, Desk
from shardline.gateway.http.routing import Routes, json_response
from shardline.gateway.models.listing import ListingError, Source
from shardline.gateway.models.model import Model as Hosted
from shardline.gateway.models.service import Service
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.tool_formats import HARMONY_CALLS, LLAMA_JSON


class ModelMeta(msgspec.Struct):
    n_ctx: int
    n_ctx_train: int
    n_vocab: int
    n_embd: int
    n_params: int
    size: int
    vocab_type: int  # llama.cpp's numbers: 1 is SentencePiece, 2 BPE, 3 WordPiece, 4 Unigram


class ModelStatus(msgspec.Struct, omit_defaults=True):
    value: Status
    args: tuple[str, ...]  # its own flags. They name files, so these and `error` need the key.
    failed: bool = False
    exit_code: int | None = None
    error: str | None = None
    progress: float | None = None  # the share of its weights that are loaded


class Architecture(msgspec.Struct):
    input_modalities: tuple[str, ...] = ("text",)
    output_modalities: tuple[str, ...] = ("text",)


class Model(msgspec.Struct, tag_field="object", tag="model", omit_defaults=True):
    id: str
    aliases: tuple[str, ...]
    created: int
    owned_by: str
    status: ModelStatus
    architecture: Architecture
    # What Anthropic's clients read.
    display_name: str
    created_at: datetime
    type: str
    # Known once the model is placed.
    meta: ModelMeta | None = None
    max_input_tokens: int | None = None
    source: Source | None = None


class OllamaModel(msgspec.Struct, tag="model"):
    name: str
    model: str
    capabilities: tuple[str, ...] = ("completion",)


class ModelList(msgspec.Struct, tag_field="object", tag="list"):
    data: list[Model]
    models: list[OllamaModel]


class Defaults(msgspec.Struct):
    n_ctx: int  # for each request
    params: GenerationSettings


class Properties(msgspec.Struct):
    default_generation_settings: Defaults
    total_slots: int
    model_alias: str
    model_path: str
    chat_template: str
    chat_template_caps: dict[str, bool]
    bos_token: str
    eos_token: str
    modalities: dict[str, bool]
    build_info: str
    endpoint_slots: bool
    media_marker: str  # for the pictures of a prompt to /completion
    endpoint_metrics: bool = True
    is_sleeping: bool = False


class ServerProperties(msgspec.Struct):
    """Of a server of several models. llama-server's clients know one by this role."""

    role: str
    max_instances: int
    models_autoload: bool
    build_info: str
    default_generation_settings: dict[str, Any]
    model_alias: str = "shardline"
    model_path: str = "none"


def add_model_routes(routes: Routes, desk: Desk) -> None:
    catalog = desk.catalog
    created = datetime.now(UTC).replace(microsecond=0)
    build = f"shardline-{version('shardline')}"

    def has_key(request: Request) -> bool:
        return bool(request.state.exchange.cache_scope or not desk.settings.api_keys)

    async def index(request: Request) -> Response:
        return json_response({"server": build, "docs": f"{desk.settings.api_prefix}/docs"})

    def describe(request: Request, model: Hosted, id: str) -> Model:
        listing, seconds = model.listing, int(created.timestamp())
        status = _status(model, has_key(request))
        sees = model.service.sight is not None if model.service else listing.has_projector
        architecture = Architecture(("text", "image")) if sees else Architecture()
        # Clients look for this owner to decide that they may use llama-server's extensions.
        named = id, listing.aliases, seconds, "llamacpp", status, architecture
        entry = Model(*named, model.name, created, "model", source=listing.source)
        if model.service and (catalog.only or model.status != "loading"):
            entry.meta = _meta(model.service)
            entry.max_input_tokens = entry.meta.n_ctx
        return entry

    async def models(request: Request) -> Response:
        if request.query_params.get("reload") and catalog.library:
            if not has_key(request):
                raise HTTPException(401, "Invalid API Key", {"WWW-Authenticate": "Bearer"})
            try:
                await catalog.rescan()
            except ListingError as error:
                raise HTTPException(500, f"The list stays as it was: {error}") from error
        entries = [describe(request, each, name) for name, each in catalog.models.items()]
        return json_response(ModelList(entries, list(map(_for_ollama, entries))))

    async def model(request: Request) -> Response:
        if not (asked := request.path_params["id"]):  # The list's path, with a slash at its end.
            return await models(request)
        try:
            found = catalog.find(asked)
        except RequestError as error:
            raise HTTPException(404, str(error)) from error
        if asked not in (found.name, *found.listing.aliases):
            raise HTTPException(
                404, f"No such model; this server has {found.name!r} (--alias adds names)"
            )
        return json_response(describe(request, found, asked))

    async def properties(request: Request) -> Response:
        if found := desk.queried(request):
            own = _properties(await desk.opened(request, found), build)
            return json_response(replace(own, is_sleeping=found.shown_status == "sleeping"))
        assert catalog.library is not None
        most, autoload = catalog.library.most, catalog.library.autoload
        defaults = {"params": {}, "n_ctx": 0}
        return json_response(ServerProperties("router", most, autoload, build, defaults))

    reload = {"reload": "If set, the models' folder, presets and cache are read again."}
    routes.add("/", index, "Name and version", gives=dict[str, Any], is_open=True)
    routes.add("/v1/models /models", models, "Models", gives=ModelList, query=reload, is_open=True)
    routes.add("/v1/models/{id}", model, "A model, by a name", gives=Model, is_open=True)
    gives = (Properties, ServerProperties) if catalog.library else Properties
    query = MODEL_QUERY | AUTOLOAD_QUERY
    routes.add("/props", properties, "Defaults and the chat template", gives=gives, query=query)


def _for_ollama(model: Model) -> OllamaModel:
    sees = "image" in model.architecture.input_modalities
    return OllamaModel(model.id, model.id, ("completion", *["multimodal"] * sees))


def _status(model: Hosted, in_full: bool) -> ModelStatus:
    status = ModelStatus(model.shown_status, model.listing.arguments if in_full else ())
    if model.failure:
        status.failed, status.exit_code = True, 1
        status.error = model.failure if in_full else None
    if model.status == "loading":
        status.progress = model.progress
    return status


def _meta(service: Service) -> ModelMeta:
    checkpoint, tokenizer = service.checkpoint, service.text.tokenizer
    architecture = checkpoint.get("general.architecture", str)
    return ModelMeta(
        n_ctx=service.fleet.context,
        n_ctx_train=checkpoint.get(f"{architecture}.context_length", int),
        n_vocab=len(tokenizer),
        n_embd=checkpoint.get(f"{architecture}.embedding_length", int),
        n_params=checkpoint.num_parameters,
        size=checkpoint.size_bytes,
        vocab_type=tokenizer.vocabulary_type,
    )


def _properties(service: Service, build: str) -> Properties:
    settings, tokenizer, template = service.settings, service.text.tokenizer, service.text.template
    sampling = replace(settings.sampling, seed=-1 if settings.seed is None else settings.seed)
    max_tokens = -1 if settings.max_tokens is None else settings.max_tokens
    has_tools = template.has_tools
    return Properties(
        Defaults(service.fleet.context, GenerationSettings.of(sampling, max_tokens)),
        total_slots=service.fleet.max_running,
        model_alias=service.model_name,
        model_path=str(service.checkpoint.path),
        chat_template=template.source,
        chat_template_caps={
            "supports_tools": has_tools,
            "supports_tool_calls": has_tools,
            "supports_parallel_tool_calls": has_tools
            and template.tool_format not in (LLAMA_JSON, HARMONY_CALLS),
            "supports_system_role": template.takes_system,
            "supports_preserve_reasoning": template.reasoning.can_preserve,
            "supports_reasoning_effort": template.reasoning.has_effort,
        },
        bos_token=tokenizer.spell(tokenizer.bos),
        eos_token=tokenizer.spell(tokenizer.eos),
        modalities={"vision": service.sight is not None, "audio": False},
        build_info=build,
        endpoint_slots=settings.slots,
        media_marker=settings.pictures.media_marker,
    )
