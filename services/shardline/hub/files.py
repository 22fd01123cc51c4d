"""What a reference to the hub comes to."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelFiles:
    model: Path
    projector: Path | None = None  # for pictures
