"""What an operator can choose about pictures."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class PictureSettings:
    image_max_bytes: int = 10 << 20
    image_max_pixels: int = 1 << 26
    image_max_count: int = 100  # in one request

    media_path: Path | None = None  # the folder that file: URLs may name
    media_hosts: tuple[str, ...] = ()  # each HOST or HOST:PORT, where `*` stands for any text
    media_marker: str = "<__media__>"  # where a raw prompt's pictures stand
