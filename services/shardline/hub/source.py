"""A model in the Hugging Face layout, as the converters read it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gguf.utility import LocalTensor, SafetensorsLocal

from shardline.hub.repository import Repository

Config = Mapping[str, Any]

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADVICE = "Name a GGUF repository of this model."
_OPTIONAL = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")


@dataclass(frozen=True)
class Source:
    """Files are fetched as they are asked for, so a model is refused before its weights come."""

    repository: Repository

    @property
    def name(self) -> str:
        return self.repository.name.rpartition("/")[2]

    def read(self, file: str) -> Any:
        return json.loads(self.repository.fetch(file).read_bytes())

    def tokenizer_folder(self) -> Path:
        for file in _OPTIONAL:
            if file in self.repository.files:
                self.repository.fetch(file)
        return self.repository.fetch("tokenizer.json").parent

    @cached_property
    def tensors(self) -> dict[str, LocalTensor]:
        whole = WEIGHTS in self.repository.files
        names = [WEIGHTS] if whole else sorted({*self.read(INDEX)["weight_map"].values()})
        tensors = {}
        for path in map(self.repository.fetch, names):
            for name, tensor in SafetensorsLocal(path).tensors.items():
                if tensor.data_range.offset + tensor.data_range.size > path.stat().st_size:
                    raise ValueError(f"{path} is cut short. Delete it, and it is downloaded again.")
                tensors[name] = tensor
        return tensors
