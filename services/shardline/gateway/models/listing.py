"""What the command line tells the gateway of each model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from shardline.engine.plan import Plan
from shardline.fleet.budget import Place
from shardline.fleet.settings import FleetSettings
from shardline.gateway.pictures.geometry import Geometry
from shardline.gateway.settings import ApiSettings
from shardline.model.checkpoint import Checkpoint
from shardline.model.projector_source import Projector
from shardline.worker.devices.inventory import Inventory

Source = Literal["cache", "models_dir", "preset"]


class ListingError(Exception):
    """A model cannot be listed or opened. The message is whole."""


@dataclass(frozen=True)
class Launch:
    """A checked model file, and all its settings."""

    checkpoint: Checkpoint
    fleet: FleetSettings
    api: ApiSettings
    place: Place
    report: Callable[[Plan, Sequence[Inventory]], None]  # logs the plan that was chosen
    geometry: Geometry | None = None  # of its projector
    projector: Projector | None = None


@dataclass(frozen=True)
class Listing:
    """A model that may be asked for. Two are equal if they would load the same."""

    name: str
    open: Callable[[], Launch] = field(compare=False)  # may block for a download
    aliases: tuple[str, ...] = ()
    source: Source | None = None
    arguments: tuple[str, ...] = ()  # its own flags, without secrets
    load_on_startup: bool = field(default=False, compare=False)
    sleep_seconds: float | None = None
    stop_seconds: float | None = None
    has_projector: bool = False  # as far as is known without opening or fetching it


@dataclass(frozen=True)
class Library:
    """Where a server of several models finds them, and how many it holds."""

    scan: Callable[[], list[Listing]]
    most: int = 4  # 0 is any number
    autoload: bool = True
    margin_bytes: int = 0
