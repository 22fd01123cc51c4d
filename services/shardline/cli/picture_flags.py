"""The flags for pictures."""

import os
import re
from pathlib import Path

from shardline.cli import values
from shardline.cli.parser import Flag
from shardline.cli.values import automatic, boolean, number, tolerant

_TOKENS = tolerant(automatic(number(int, 1, 1 << 16), "-1", "0"))
_HOST = re.compile(r"(?:[a-z0-9*_.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?")


def _folder(text: str) -> Path:
    if not text or not os.path.isdir(path := values.path(text)):
        raise ValueError(f"{text!r} is not a folder.")
    return path


def _hosts(text: str) -> tuple[str, ...]:
    hosts = values.comma_list(text.lower())
    if wrong := [host for host in hosts if not _HOST.fullmatch(host)]:
        raise ValueError(
            f"expected hosts such as example.com, *.example.com or 10.0.0.7:9000, not {wrong[0]!r}."
        )
    return hosts


def _marker(text: str) -> str:
    if not text:
        raise ValueError("it is empty.")
    return text


# fmt: off
PROJECTOR = (
    Flag("-mm --mmproj", "mmproj", "the model's projector, for pictures (default with -hf: the "
         "repository's)", "FILE", values.path, "LLAMA_ARG_MMPROJ"),
    Flag("--mmproj-auto", "uses_projector", None, None, tolerant(boolean), "LLAMA_ARG_MMPROJ_AUTO",
         negatable=True),
    Flag("--no-mmproj --no-mmproj-auto", "uses_projector", "fetch and load no projector",
         None, tolerant(boolean), implied="off"),
)

PICTURES = (
    Flag("--mmproj-offload", "mmproj_offload", None, None, tolerant(boolean),
         "LLAMA_ARG_MMPROJ_OFFLOAD", negatable=True),
    Flag("--no-mmproj-offload", "mmproj_offload", "run the projector on the CPU",
         None, tolerant(boolean), implied="off"),
    Flag("--image-min-tokens", "image_min_tokens", "smaller pictures are enlarged to this, for "
         "Qwen (default: 8)", "N", _TOKENS, "LLAMA_ARG_IMAGE_MIN_TOKENS"),
    Flag("--image-max-tokens", "image_max_tokens", "larger ones are reduced to this (default: 4096 "
         "for Qwen)", "N", _TOKENS, "LLAMA_ARG_IMAGE_MAX_TOKENS"),
    Flag("--image-max-bytes", "image_max_bytes", "a larger file is refused (default: 10485760)",
         "N", number(int, 1), "SHARDLINE_IMAGE_MAX_BYTES"),
    Flag("--image-max-pixels", "image_max_pixels", "a picture with more is refused "
         "(default: 67108864)", "N", number(int, 1), "SHARDLINE_IMAGE_MAX_PIXELS"),
    Flag("--image-max-count", "image_max_count", "a request with more pictures is refused "
         "(default: 100)", "N", number(int, 1), "SHARDLINE_IMAGE_MAX_COUNT"),
    Flag("--media-path", "media_path", "requests may name files in this folder, as file://NAME",
         "DIR", tolerant(_folder), "SHARDLINE_MEDIA_PATH"),
    Flag("--media-hosts", "media_hosts", "requests may name URLs on these hosts, each HOST or "
         "HOST:PORT; * stands for any text, and allows only public addresses",
         "LIST", _hosts, "SHARDLINE_MEDIA_HOSTS", repeats=True),
    Flag("--media-marker", "media_marker", "stands for a picture in a prompt to /completion "
         "(default: <__media__>)", "TEXT", _marker, "LLAMA_MEDIA_MARKER"),
)
# fmt: on
