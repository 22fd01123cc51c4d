"""Turns parsed flags into the settings of placement, the fleet and the API."""

import logging
from dataclasses import fields, replace
from typing import Any

from shardline.cli.parser import Options
from shardline.cli.sampling import default_sampling
from shardline.cli.values import CACHE_TYPES, LARGEST
from shardline.engine.placement.settings import PlacementSettings
from shardline.fleet.settings import FleetSettings
from shardline.gateway.pictures.settings import PictureSettings
from shardline.gateway.settings import ApiSettings
from shardline.model.rope import RopeOverride
from shardline.worker.devices.names import ANY_GPU, CPU

log = logging.getLogger(__name__)


def placement_settings(options: Options) -> PlacementSettings:
    chosen = _fields(PlacementSettings, options)
    if options.get("devices") == (ANY_GPU,):
        chosen.update(devices=(), gpu_only=True)
    if options.get("split_mode") == "none":
        chosen.update(single_gpu=options.get("main_gpu", 0))
    if options.get("pool_tokens") == 0:
        chosen.update(pool_tokens=None, least_pool_tokens=LARGEST)
    return PlacementSettings(**chosen, kv_type=_kv_type(options))


def fleet_settings(options: Options, placement: PlacementSettings) -> FleetSettings:
    chosen = _fields(FleetSettings, options)
    if "ray_address" in options:
        chosen.setdefault("nodes", max(placement.devices.count(CPU), 1))
    rope = RopeOverride(**_fields(RopeOverride, options))
    return FleetSettings(**chosen, rope=rope, needs_gpus=placement.needs_gpus)


def api_settings(options: Options, vocab: int) -> ApiSettings:
    chosen = _fields(ApiSettings, options)
    chosen.update(api_keys=api_keys(options), chat_template_kwargs=_template_variables(options))
    if isinstance(options["model"], str):
        chosen.setdefault("aliases", (options["model"],))
    if options.get("rerank"):
        chosen.update(pooling="rank")
    pictures = PictureSettings(**_fields(PictureSettings, options))
    return ApiSettings(**chosen, sampling=default_sampling(options, vocab), pictures=pictures)


def server_settings(options: Options) -> ApiSettings:
    """For what a server of several models decides before it knows the model."""
    return replace(ApiSettings(**_fields(ApiSettings, options)), api_keys=api_keys(options))


def api_keys(options: Options) -> tuple[str, ...]:
    """Those of `--api-key` come first."""
    return (*options.get("api_keys", ()), *options.get("file_keys", ()))


def _kv_type(options: Options) -> str:
    asked = {"-ctk": options.get("key_type", "f16"), "-ctv": options.get("value_type", "f16")}
    if replaced := [
        f"{flag} {kind} runs as {CACHE_TYPES[kind]}"
        for flag, kind in asked.items()
        if CACHE_TYPES[kind] != kind
    ]:
        log.info("The cache types are f16, q8_0 and q4_0, so %s.", " and ".join(replaced))
    return "/".join(dict.fromkeys(CACHE_TYPES[kind] for kind in asked.values()))


def _template_variables(options: Options) -> Options:
    """A flag of its own beats `--chat-template-kwargs`."""
    own = {
        key: options[key] for key in ("preserve_reasoning", "reasoning_effort") if key in options
    }
    variables = options.get("chat_template_kwargs", {}) | own
    return {key: value for key, value in variables.items() if key not in own or value is not None}


def _fields(settings: type[Any], options: Options) -> Options:
    return {field.name: options[field.name] for field in fields(settings) if field.name in options}
