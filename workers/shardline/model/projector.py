"""What a replica must know of the file that turns pictures into rows for its model."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Projector:
    path: Path
    fingerprint: str
    most_rows: int  # of one picture
    parts: int = 1  # of a row: the input, and what is added after each of the first layers
    whole: bool = False  # whether a row sees all of its picture, and not only the rows before it
    offload: bool = True  # whether the tower is on the first stage's device, or else on its CPU
