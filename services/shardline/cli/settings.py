"""Turns parsed flags into the settings of placement, the fleet and the API."""

from dataclasses import fields
from typing import Any

from shardline.cli.parser import Options, UsageError
from shardline.cli.values import LARGEST
from shardline.engine.placement.settings import PlacementSettings
from shardline.engine.request import Sampling
from shardline.fleet.settings import FleetSettings
from shardline.gateway.settings import ApiSettings
from shardline.model.rope import RopeOverride
from shardline.worker.devices.names import ANY_GPU, CPU


def placement_settings(options: Options) -> PlacementSettings:
    chosen = _fields(PlacementSettings, options)
    if options.get("devices") == (ANY_GPU,):
        if options.get("gpu_layers") == 0:
            raise UsageError("-dev gpu rules out the CPU, and -ngl 0 rules out GPUs.")
        chosen.update(devices=(), gpu_only=True)
    if options.get("split_mode") == "none":
        chosen.update(single_gpu=options.get("main_gpu", 0))
    if options.get("pool_tokens") == 0:
        chosen.update(pool_tokens=None, least_pool_tokens=LARGEST)
    keys, values = options.get("key_type", "f16"), options.get("value_type", "f16")
    if keys != values:
        raise UsageError("-ctk and -ctv must agree: give -ctk q8_0 -ctv q8_0, or neither.")
    return PlacementSettings(**chosen, kv_type=keys)


def fleet_settings(options: Options, placement: PlacementSettings) -> FleetSettings:
    chosen = _fields(FleetSettings, options)
    if "ray_address" in options:
        chosen.setdefault("nodes", max(placement.devices.count(CPU), 1))
    elif options.get("nodes", 1) > 1:
        raise UsageError("--nodes needs --ray-address.")
    rope = RopeOverride(**_fields(RopeOverride, options))
    return FleetSettings(**chosen, rope=rope, needs_gpus=placement.needs_gpus)


def api_settings(options: Options, vocab: int) -> ApiSettings:
    biases = dict(options.get("biases", ()))
    if max(biases, default=0) >= vocab:
        raise UsageError(f"--logit-bias: the model has {vocab} tokens, so none is {max(biases)}.")
    sampling = {name: options[name] for name in Sampling.__struct_fields__ if name in options}
    sampling.pop("seed", None)  # the API's own setting, which may be None
    chosen = _fields(ApiSettings, options)
    chosen.update(api_keys=api_keys(options))
    if isinstance(options["model"], str):
        chosen.setdefault("aliases", (options["model"],))
    return ApiSettings(**chosen, sampling=Sampling(**sampling, logit_bias=biases))


def api_keys(options: Options) -> tuple[str, ...]:
    """Those of `--api-key` come first."""
    return (*options.get("api_keys", ()), *options.get("file_keys", ()))


def _fields(settings: type[Any], options: Options) -> Options:
    return {field.name: options[field.name] for field in fields(settings) if field.name in options}
