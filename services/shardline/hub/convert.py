"""Converts a repository of safetensors once, and keeps the result in the hub's assets cache."""

import fcntl
import json
import logging
import os
from pathlib import Path

from huggingface_hub import cached_assets_path

from shardline.hub.errors import HubError
from shardline.hub.llama import check_config, write_gguf
from shardline.hub.repository import Repository

log = logging.getLogger(__name__)

# Raise this when the output changes, so that older conversions are not taken for current.
FORMAT = 1
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OPTIONAL = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def converted_model(repository: Repository, quant: str) -> Path:
    if "config.json" not in repository.files or not {_WEIGHTS, _INDEX} & {*repository.files}:
        raise HubError(f"There is no GGUF file in {repository}, nor safetensors with a config.")
    if quant.upper() not in ("", "Q8_0"):
        raise HubError(
            f"There is no GGUF file in {repository}, and safetensors convert only to Q8_0. "
            f"Leave out :{quant}, or name a GGUF repository."
        )
    try:
        snapshot = repository.fetch("config.json").parent  # named for its commit
        folder = cached_assets_path("shardline", repository.name, f"{snapshot.name}-{FORMAT}")
        target = folder / f"{repository.name.rpartition('/')[2]}-Q8_0.gguf"
        if not target.exists():
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():  # another server may have made it while this one waited
                    _convert(repository, snapshot, target)
    except KeyError as error:
        raise HubError(f"Cannot convert {repository}: its files lack the key {error}.") from None
    except (OSError, ValueError) as error:
        raise HubError(f"Cannot convert {repository}: {error}") from None
    return target


def _convert(repository: Repository, snapshot: Path, target: Path) -> None:
    config = json.loads((snapshot / "config.json").read_bytes())
    check_config(config)
    for file in ("tokenizer.json", *(file for file in _OPTIONAL if file in repository.files)):
        repository.fetch(file)
    names = [_WEIGHTS]
    if _WEIGHTS not in repository.files:
        names = sorted({*json.loads(repository.fetch(_INDEX).read_bytes())["weight_map"].values()})
    weights = [repository.fetch(name) for name in names]

    log.info("Converting %s to %s", repository.name, target)
    # Only a whole file ever has the final name. The next attempt overwrites what a kill leaves.
    partial = target.with_suffix(".partial")
    try:
        write_gguf(repository.name, config, snapshot, weights, partial)
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
