"""Chooses a repository's model file and fetches all its parts."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from shardline.hub.convert import converted_model
from shardline.hub.errors import HubError
from shardline.hub.repository import Repository

DEFAULT_QUANT = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


def fetch_model(
    reference: str, file: str | None = None, offline: bool = False, token: str | None = None
) -> Path:
    """The local path of `user/repo[:quant]`, or of the repository's `file`."""
    name, _, quant = reference.partition(":")
    repository = Repository.open(name, offline, token)
    if file is None:
        models = model_files(repository.files)
        if not models:
            return converted_model(repository, quant)
        file = match_quant(models, quant or DEFAULT_QUANT)
        if file is None and quant:
            raise HubError(f"No {quant} file is in {repository}. It has {', '.join(models)}.")
        file = file or models[0]
    paths = [repository.fetch(part) for part in _parts(file)]
    return paths[0]


def model_files(files: Sequence[str]) -> list[str]:
    """The GGUF files that can be served: no projector, and only the first part of a split."""
    models = []
    for file in files:
        name = PurePosixPath(file).name.lower()
        if name.endswith(".gguf") and "mmproj" not in name and _parts(file)[0] == file:
            models.append(file)
    return sorted(models, key=lambda file: (_is_companion(file), file))


def match_quant(models: Sequence[str], quant: str) -> str | None:
    """The quant is a whole word of the path: F16 is not BF16, and Q4_K is not Q4_K_M."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    # The shortest name is the plain one, where a variant such as UD-Q4_K_M stands beside it.
    return min(
        filter(word.search, models), key=lambda file: (_is_companion(file), len(file)), default=None
    )


def _is_companion(file: str) -> bool:
    """Likely a calibration matrix or a draft head, though some models are named so too."""
    name = PurePosixPath(file).name.lower()
    return "imatrix" in name or name.startswith("mtp-")


def _parts(file: str) -> list[str]:
    part = _PART.search(file)
    if part is None:
        return [file]
    count = max(int(part[2]), 1)
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in range(1, count + 1)]
