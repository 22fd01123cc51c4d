"""Converts a repository of safetensors once, and keeps the result in the hub's assets cache.

What a converter cannot convert faithfully raises ValueError.
"""

import fcntl
import logging
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import gguf
from huggingface_hub import cached_assets_path

from shardline.hub import bert, idefics, llama
from shardline.hub.errors import HubError
from shardline.hub.files import ModelFiles
from shardline.hub.repository import Repository
from shardline.hub.source import ADVICE, INDEX, WEIGHTS, Config, Source
from shardline.hub.tensors import Tensor, write_tensors

log = logging.getLogger(__name__)

# Adds a file's keys, and gives its tensors.
Converter = Callable[[gguf.GGUFWriter, Source, Config], dict[str, Tensor]]

# Raise this when the output changes, so that older conversions are not taken for current.
FORMAT = 1
_PROJECTOR = "clip"
# For each `model_type`, the architectures of its files. The model is last, so that a cache which
# lists it has its projector too.
_CONVERTERS: dict[str, dict[str, Converter]] = {
    "llama": {"llama": llama.model},
    "idefics3": {_PROJECTOR: idefics.projector, "llama": idefics.text_model},
    "bert": {"bert": bert.model},
    "xlm-roberta": {"bert": bert.model},
}


def converted_files(repository: Repository, quant: str, projector: bool) -> ModelFiles:
    if "config.json" not in repository.files or not {WEIGHTS, INDEX} & {*repository.files}:
        raise HubError(f"There is no GGUF file in {repository}, nor safetensors with a config.")
    if quant.upper() not in ("", "Q8_0"):
        raise HubError(
            f"There is no GGUF file in {repository}, and safetensors convert only to Q8_0. "
            f"Leave out :{quant}, or name a GGUF repository."
        )
    try:
        *others, model = _convert(Source(repository))
    except KeyError as error:
        raise HubError(f"Cannot convert {repository}: its files lack the key {error}.") from None
    except (OSError, ValueError) as error:
        raise HubError(f"Cannot convert {repository}: {error}") from None
    return ModelFiles(model, others[0] if others and projector else None)


def _convert(source: Source) -> list[Path]:
    config = source.read("config.json")
    if config.get("model_type") not in _CONVERTERS:
        raise ValueError(
            f"its architecture is {config.get('model_type')}, and only these are converted: "
            f"{', '.join(_CONVERTERS)}. {ADVICE}"
        )
    if "quantization_config" in config:
        raise ValueError(f"its weights are already quantized. {ADVICE}")
    commit = source.repository.fetch("config.json").parent.name
    folder = cached_assets_path("shardline", source.repository.name, f"{commit}-{FORMAT}")
    targets = []
    for architecture, converter in _CONVERTERS[config["model_type"]].items():
        prefix = "mmproj-" if architecture == _PROJECTOR else ""
        target = folder / f"{prefix}{source.name}-Q8_0.gguf"
        if not target.exists():
            with (folder / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not target.exists():  # another server may have made it while this one waited
                    _write(target, architecture, converter, source, config)
        targets.append(target)
    return targets


def _write(
    target: Path, architecture: str, converter: Converter, source: Source, config: Config
) -> None:
    # Only a whole file ever has the final name. The next attempt overwrites what a kill leaves.
    partial = target.with_suffix(".partial")
    try:
        with closing(gguf.GGUFWriter(partial, architecture)) as writer:
            writer.add_name(source.name)
            writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            tensors = converter(writer, source, config)
            log.info("Converting %s to %s", source.repository.name, target)
            write_tensors(writer, tensors)
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
