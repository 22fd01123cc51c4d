"""What a replica must know of the file that turns pictures into rows for its model."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from shardline.kernels.dry import Dry, DryCpu
from shardline.kernels.stacks import MakeStack
from shardline.model.checkpoint import Checkpoint
from shardline.model.config import ModelConfig
from shardline.model.encoder.config import TowerKind, read_tower_config
from shardline.model.encoder.loader import Progress
from shardline.model.encoder.tower import Tower
from shardline.model.errors import ModelError

_LEAST_HELD_ROWS = 2048


@dataclass(frozen=True)
class Projector:
    path: Path
    fingerprint: str
    most_rows: int  # of one picture
    parts: int = 1  # of a row: the input, and what is added after each of the first layers
    whole: bool = False  # whether a row sees all of its picture, and not only the rows before it
    offload: bool = True  # whether the tower is on the first stage's device, or else on its CPU

    @property
    def held_rows(self) -> int:
        """What the first stage may keep: a picture that steps are using, and the next."""
        return max(2 * self.most_rows, _LEAST_HELD_ROWS)

    def load(self, make: MakeStack, progress: Progress) -> Tower:
        file = self.open()
        tower = Tower(file, read_tower_config(file), make, self.most_rows, progress)
        for part in file.files:
            part.check_unwritten()
        return tower

    def open(self) -> Checkpoint:
        file = Checkpoint.open(self.path)
        if file.fingerprint != self.fingerprint:
            raise ModelError.not_original(self.path)
        return file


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
