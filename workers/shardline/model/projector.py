"""Checks a projector against its model, and counts its tower's memory."""

from functools import lru_cache
from pathlib import Path

from shardline.kernels.dry import Dry, DryCpu
from shardline.model.checkpoint import Checkpoint
from shardline.model.config import ModelConfig
from shardline.model.encoder.config import TowerKind, read_tower_config
from shardline.model.encoder.tower import Tower
from shardline.model.projector_source import Projector as Projector


@lru_cache(64)
def tower_bytes(projector: Projector, dry: Dry) -> int:
    """Weights and scratch, by a dry run."""
    file = projector.open()
    tower = Tower(file, read_tower_config(file), dry.stack, projector.most_rows)
    return tower.backend.memory_bytes()


def open_projector(
    path: Path, model: ModelConfig, most_rows: int = 4096, offload: bool = True
) -> Projector:
    """Raises ModelError unless it suits the model. A tower of one size ignores `most_rows`."""
    file = Checkpoint.open(path)
    tower = read_tower_config(file)
    if tower.output_width != model.hidden:
        raise file.error(
            f"this projector is another model's: its rows have {tower.output_width:,} values, "
            f"and the model's have {model.hidden:,}"
        )
    is_qwen, parts = tower.kind is TowerKind.QWEN3VL, 1 + len(tower.deepstack)
    if is_qwen != any(model.rope.sections) or parts > len(model.layers) + 1:
        raise file.error(
            f"this projector is another model's: its type, {tower.kind.value}, does not go with "
            f"this {model.architecture} model"
        )
    if size := tower.image_size:
        most_rows = tower.rows(size, size)
    most_rows, whole = min(most_rows, model.context), tower.kind is TowerKind.GEMMA3
    projector = Projector(path.absolute(), file.fingerprint, most_rows, parts, whole, offload)
    tower_bytes(projector, DryCpu())  # which checks every tensor
    return projector
