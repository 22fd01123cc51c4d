"""What each command does once its flags are read. Each returns the exit status."""

import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardline.cli import report
from shardline.cli.free_sizes import print_splits
from shardline.cli.parser import BESIDE, Options, UsageError
from shardline.cli.projector import choose_projector
from shardline.cli.refusals import CONTEXT_SHIFT, could_shift
from shardline.cli.sampling import with_file_defaults
from shardline.cli.settings import api_settings, fleet_settings, placement_settings, server_settings
from shardline.cli.speculation import with_speculation
from shardline.engine.cluster.node import run_node
from shardline.engine.cluster.site import survey
from shardline.engine.placement.encoder import EncoderPlanner
from shardline.engine.placement.planner import Planner
from shardline.engine.plan import Plan
from shardline.fleet.settings import FleetSettings
from shardline.gateway.generation.uses import Uses
from shardline.gateway.models.listing import Launch, Library, Listing
from shardline.gateway.pictures.geometry import Geometry
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.model import TextModel
from shardline.hub.files import ModelFiles
from shardline.model.checkpoint import Checkpoint
from shardline.model.costs import model_costs
from shardline.model.errors import ModelError
from shardline.model.families import read_config
from shardline.model.purpose import read_purpose
from shardline.worker.devices.inventory import Inventory, take_inventory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Launch:
    """A checked model file, and all settings."""

    checkpoint: Checkpoint
    planner: Planner | EncoderPlanner
    fleet: FleetSettings
    api: ApiSettings
    wants_gpus: bool
    geometry: Geometry | None = None

    @classmethod
    def of(cls, options: Options) -> "_Launch":
        placement = placement_settings(options)
        fleet = fleet_settings(options, placement)
        if fleet.ray_address is None and _wants_gpus(options):  # before a long download
            _warn_without_gpu(_inventories(fleet))
        files = _files(options)
        checkpoint = Checkpoint.open(files.model)
        if (purpose := read_purpose(checkpoint)).encoder:
            if "mmproj" in options:
                raise UsageError(
                    f"--mmproj: {checkpoint.path} is an encoder, which takes only text."
                )
            api, whole = api_settings(options, purpose.vocab), EncoderPlanner(placement, checkpoint)
            return cls(checkpoint, whole, fleet, api, _wants_gpus(options))
        config = read_config(checkpoint, fleet.rope)
        if options.get("context_shift"):
            if could_shift(checkpoint):
                raise UsageError(CONTEXT_SHIFT)
            log.info("--context-shift has no effect with this model, as in llama-server.")
        costs = model_costs(checkpoint, config, placement.kv_type)
        speculation, costs = with_speculation(options, checkpoint, costs)
        projector, geometry = choose_projector(options, files.projector, checkpoint, config)
        placement = replace(placement, projector=projector, needs_projector="mmproj" in options)
        planner = Planner(replace(placement, speculation=speculation), costs)
        api = api_settings(with_file_defaults(options, checkpoint), config.vocab)
        return cls(checkpoint, planner, fleet, api, _wants_gpus(options), geometry)

    def place(self, nodes: Sequence[Inventory], share: float = 1.0) -> Plan:
        settings = replace(self.planner.settings, spare_share=share)
        return replace(self.planner, settings=settings).place(nodes)

    def warn(self, nodes: Sequence[Inventory]) -> None:
        if self.fleet.ray_address and self.wants_gpus:
            _warn_without_gpu(nodes)

    def report(self, placed: Plan, nodes: Sequence[Inventory]) -> None:
        self.warn(nodes)
        for line in report.plan_lines(placed, nodes):
            log.info("%s", line)


def serve(options: Options) -> int:
    if options.get("list_devices"):
        return _list_devices(options)
    models: Listing | Library
    if "model" in options:
        if options.keys() & {"models_dir", "models_preset"}:
            log.info("--models-dir and --models-preset have no effect with -m or -hf.")
        only = _open(options)
        fleet, api, name = only.fleet, only.api, only.api.model_name(only.checkpoint.path)
        sleep = options.get("sleep_seconds")
        models = Listing(name, lambda: only, api.aliases, load_on_startup=True, sleep_seconds=sleep)
    else:
        from shardline.cli.library import library

        fleet, api = fleet_settings(options, placement_settings(options)), server_settings(options)
        models = library(options, _open)

    from shardline.gateway import serve as server

    host, port = options.get("host", "127.0.0.1"), options.get("port", 8080)
    if host == "::" and not socket.has_dualstack_ipv6():  # the chart says so on every cluster
        host = "0.0.0.0"
    return server.serve(fleet, api, models, host, port)


def _open(options: Options) -> Launch:
    launch = _Launch.of(options)
    return Launch(
        launch.checkpoint,
        launch.fleet,
        launch.api,
        launch.place,
        launch.report,
        launch.geometry,
        launch.planner.settings.projector,
    )


def plan(options: Options) -> int:
    if options.get("list_devices"):
        return _list_devices(options)
    launch = _Launch.of(options)
    tokenizer = TextModel.load(launch.checkpoint, launch.api.chat_template).tokenizer
    Uses(launch.api, launch.checkpoint, tokenizer)  # which refuses what the server would
    if "free" in options:
        if isinstance(launch.planner, EncoderPlanner):
            raise UsageError("--free shows how a model is split, and an encoder never is.")
        return 0 if print_splits(launch.planner, take_inventory(False), options["free"]) else 1
    nodes = _inventories(launch.fleet)
    launch.warn(nodes)
    report.print_plan(launch.place(nodes), nodes)
    return 0


def inspect(options: Options) -> int:
    files = _files(options)
    checkpoint = Checkpoint.open(files.model)
    facts = list(report.file_facts(checkpoint))
    try:
        if (purpose := read_purpose(checkpoint)).encoder:
            more: list[tuple[str, object]] = [
                ("Use", "reranking" if purpose.ranks else "embeddings")
            ]
        else:
            config = read_config(checkpoint)
            more = list(report.cost_facts(model_costs(checkpoint, config)))
            if projector := choose_projector(options, files.projector, checkpoint, config)[0]:
                more.append(("Projector", projector.path))
        TextModel.load(checkpoint)
    except ModelError as error:
        report.print_facts([*facts, ("Supported", f"no: {error}")])
        return 1
    report.print_facts([*facts, *more, ("Supported", "yes")])
    return 0


def node(options: Options) -> int:
    if "model" in options:
        log.info("The model is at %s", Checkpoint.open(_files(options).model).path)
    host, port = options.get("host", "127.0.0.1"), options.get("port", 6379)
    return run_node(host, port, options.get("join"))


def _list_devices(options: Options) -> int:
    nodes = _inventories(fleet_settings(options, placement_settings(options)))
    print("\n".join(report.device_lines(nodes)))
    return 0


def _wants_gpus(options: Options) -> bool:
    """Whether `-ngl` asks for GPUs. With `-dev` or `--free`, their lack is an error, or meant."""
    return options.get("gpu_layers", 0) != 0 and not options.keys() & {"devices", "free"}


def _warn_without_gpu(nodes: Sequence[Inventory]) -> None:
    if cause := report.why_no_gpu(nodes):
        log.warning(
            "-ngl asks for a GPU, but none is usable, so the model runs on the CPU. %s", cause
        )


def _inventories(fleet: FleetSettings) -> list[Inventory]:
    if fleet.ray_address is None:
        return [take_inventory(fleet.needs_gpus)]
    return survey(fleet.ray_address, fleet.nodes, fleet.needs_gpus)


def _files(options: Options) -> ModelFiles:
    model = options.get("model")
    if model is None:
        raise UsageError("name a model, with -m FILE or -hf USER/REPO[:QUANT].")
    if isinstance(model, Path):
        return ModelFiles(model, options.get(BESIDE))
    from shardline.hub.fetch import fetch_files

    offline = options.get("offline", False)
    projector = options.get("uses_projector", True) and "mmproj" not in options
    return fetch_files(model, options.get("hf_file"), offline, options.get("hf_token"), projector)
