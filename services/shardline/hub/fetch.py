"""Chooses a repository's model file and fetches all its parts."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import is_offline_mode

from shardline.hub.convert import converted_model
from shardline.hub.download import remove_orphans
from shardline.hub.errors import HubError, Unreachable
from shardline.hub.repository import Repository

log = logging.getLogger(__name__)

DEFAULT_QUANT = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


def fetch_model(
    reference: str, file: str | None = None, offline: bool = False, token: str | None = None
) -> Path:
    """The local path of `user/repo[:quant]`, or of the repository's `file`."""
    name, _, quant = reference.partition(":")
    if offline or is_offline_mode():
        return _from_cache(name, quant, file, "downloads are off. Run once without --offline")
    try:
        return _from_hub(Repository.on_hub(name, token), quant, file)
    except Unreachable as reason:
        path = _from_cache(name, quant, file, str(reason))
        log.warning("%s comes from the cache, since %s", path.name, reason)
        return path


def _from_hub(repository: Repository, quant: str, file: str | None) -> Path:
    models = model_files(repository.files)
    if file is None and not models:
        repository = repository.beside("config.json")
        path = converted_model(repository, quant)
    elif file := file or _choose(models, quant):
        repository = repository.beside(file)
        path, *_ = [repository.fetch(part) for part in _parts(file)]
    else:
        raise HubError(f"No {quant} file is in {repository}. It has {', '.join(models)}.")
    remove_orphans(repository.folder)
    return path


def _from_cache(name: str, quant: str, file: str | None, why: str) -> Path:
    snapshots = Repository.cached(name)
    # Each model that is whole in some snapshot, with the likeliest such snapshot.
    homes = {
        each: snapshot
        for snapshot in reversed(snapshots)
        for each in snapshot.files
        if {*_parts(each)} <= {*snapshot.files}
    }
    models = model_files(list(homes))
    chosen = file or _choose(models, quant)
    if chosen in homes:
        return homes[chosen].fetch(_parts(chosen)[0])
    failures = []
    sources = [snapshot for snapshot in snapshots if "config.json" in snapshot.files]
    for snapshot in sources if file is None and not models else ():
        try:
            return converted_model(snapshot, quant)
        except HubError as error:
            failures.append(f" {error}")
    wanted = f"{file or quant} of {name}" if file or quant else name
    others = f" The cache has {', '.join(models)}." if models else "".join(failures[:1])
    raise HubError(f"{wanted} is not in the hub cache, and {why}.{others}")


def _choose(models: Sequence[str], quant: str) -> str | None:
    if quant:
        return match_quant(models, quant)
    return match_quant(models, DEFAULT_QUANT) or next(iter(models), None)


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
