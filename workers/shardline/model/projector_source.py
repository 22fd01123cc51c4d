"""What a replica must know of the file that turns pictures into rows for its model."""

from dataclasses import dataclass
from pathlib import Path

from shardline.kernels.stacks import MakeStack
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.config import read_tower_config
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
