"""Fetches all parts of a model and its projector, from the hub or else from a cache."""

import logging
from pathlib import Path

from huggingface_hub import is_offline_mode

from shardline.hub.choice import choose_model, choose_projector, model_files, parts
from shardline.hub.convert import converted_files
from shardline.hub.download import remove_orphans
from shardline.hub.errors import HubError, Unreachable
from shardline.hub.files import ModelFiles
from shardline.hub.repository import Repository

log = logging.getLogger(__name__)


def fetch_model(
    reference: str, file: str | None = None, offline: bool = False, token: str | None = None
) -> Path:
    """The local path of `user/repo[:quant]`, or of the repository's `file`."""
    return fetch_files(reference, file, offline, token, projector=False).model


def fetch_files(
    reference: str,
    file: str | None = None,
    offline: bool = False,
    token: str | None = None,
    projector: bool = True,
) -> ModelFiles:
    """The same, and with `projector` the one that goes with that model, if there is any."""
    name, _, quant = reference.partition(":")
    if offline or is_offline_mode():
        why = "downloads are off. Run once without --offline"
        return _from_cache(name, quant, file, projector, why)
    try:
        return _from_hub(Repository.on_hub(name, token), quant, file, projector)
    except Unreachable as reason:
        files = _from_cache(name, quant, file, projector, str(reason))
        log.warning("%s comes from the cache, since %s", files.model.name, reason)
        return files


def _from_hub(repository: Repository, quant: str, file: str | None, projector: bool) -> ModelFiles:
    models = model_files(repository.files)
    others = [each for each in repository.files if each.endswith(".gguf") and each not in models]
    if file is None and not models and ("config.json" in repository.files or not others):
        repository = repository.beside("config.json")
        files = converted_files(repository, quant, projector)
    elif file := file or choose_model(repository.files, quant):
        repository = repository.beside(file)
        files = ModelFiles(_whole(repository, file))
        if projector and (other := choose_projector(repository.files, file)):
            files = ModelFiles(files.model, _projector(repository, other))
    else:
        has = f" It has {', '.join(models)}." if models else ""
        skipped = ", ".join(each for each in others if parts(each)[0] == each)
        if skipped:
            has += f" By their names, these are no models (-hff takes any file): {skipped}."
        raise HubError(f"No {quant or 'model'} file is in {repository}.{has}")
    remove_orphans(repository.folder)
    return files


def _whole(repository: Repository, file: str) -> Path:
    first, *_ = [repository.fetch(part) for part in parts(file)]
    return first


def _projector(repository: Repository, file: str) -> Path | None:
    """The model is of use without it."""
    try:
        return _whole(repository.beside(file), file)
    except HubError as error:
        log.warning("The model will take no pictures, for lack of %s: %s", file, error)
        return None


def _from_cache(name: str, quant: str, file: str | None, projector: bool, why: str) -> ModelFiles:
    snapshots = Repository.cached(name)
    # Each model that is whole in some snapshot, with the likeliest such snapshot.
    homes = {
        each: snapshot
        for snapshot in reversed(snapshots)
        for each in snapshot.files
        if {*parts(each)} <= {*snapshot.files}
    }
    models = model_files(list(homes))
    chosen = file or choose_model(list(homes), quant)
    if chosen in homes:
        other = choose_projector(list(homes), chosen) if projector else None
        path = _whole(homes[chosen], chosen)
        return ModelFiles(path, _whole(homes[other], other) if other else None)
    failures = []
    sources = [snapshot for snapshot in snapshots if "config.json" in snapshot.files]
    for snapshot in sources if file is None and not models else ():
        try:
            return converted_files(snapshot, quant, projector)
        except HubError as error:
            failures.append(f" {error}")
    wanted = f"{file or quant} of {name}" if file or quant else name
    others = f" The cache has {', '.join(models)}." if models else "".join(failures[:1])
    raise HubError(f"{wanted} is not in the hub cache, and {why}.{others}")
