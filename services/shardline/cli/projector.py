"""Chooses a model's projector, and the sizes of its pictures."""

import logging
from pathlib import Path

from shardline.cli.parser import Options
from shardline.gateway.pictures.geometry import Geometry, Proportional, Stretched, Tiled
from shardline.gateway.text.tokenizer import special_texts
from shardline.model.checkpoint import Checkpoint
from shardline.model.config import ModelConfig
from shardline.model.encoder.config import TowerConfig, TowerKind, read_tower_config
from shardline.model.errors import ModelError
from shardline.model.projector import Projector, open_projector

log = logging.getLogger(__name__)

LEAST_TOKENS, MOST_TOKENS = 8, 4096  # llama.cpp's, for Qwen


def choose_projector(
    options: Options, found: Path | None, model: Checkpoint, config: ModelConfig
) -> tuple[Projector, Geometry] | tuple[None, None]:
    """That of `--mmproj` must fit. One that was only `found` beside the model may be left out."""
    path = options.get("mmproj", found)
    if path is None or not options.get("uses_projector", True):
        return None, None
    least, most = options.get("image_min_tokens"), options.get("image_max_tokens")
    limit = most or max(MOST_TOKENS, least or 0)
    try:
        projector = open_projector(path, config, limit, options.get("mmproj_offload", True))
        file = Checkpoint.open(path)
        geometry = _geometry(read_tower_config(file), least, most, limit)
        if missing := sorted({*geometry.frame} - special_texts(model)):
            raise file.error(f"it does not fit the model, whose vocabulary lacks {missing[0]}")
    except ModelError as error:
        if "mmproj" in options:
            raise ModelError(f"--mmproj: {error}") from error
        log.warning("The model will take no pictures: %s", error)
        return None, None
    return projector, geometry


def _geometry(tower: TowerConfig, least: int | None, most: int | None, limit: int) -> Geometry:
    """`least` and `most` are the flags, and `limit` the latter or its default."""
    if (side := tower.image_size) is None:
        return Proportional(tower.row_side, least or min(LEAST_TOKENS, limit), limit)
    across = side // tower.row_side
    if least or (most and most < across**2):
        log.info(
            "This projector gives %d tokens at a time, so --image-min-tokens has no effect, "
            "nor has an --image-max-tokens below that.",
            across**2,
        )
    if tower.kind is TowerKind.GEMMA3:
        return Stretched(side, across)
    return Tiled(side, across, tower.longest_side or side, most)
