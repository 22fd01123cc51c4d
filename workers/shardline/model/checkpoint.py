"""A model's GGUF files, split or not, as one set of metadata and tensors."""

import hashlib
import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.weight import Weight
from shardline.model.errors import ModelError
from shardline.model.file import ModelFile
from shardline.model.header import Header, Strings, TensorInfo, read_header

T = TypeVar("T", int, float, bool, str)

_PART = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_SAMPLE_BYTES = 64


@dataclass(frozen=True)
class Checkpoint:
    parts: tuple[Path, ...]
    headers: tuple[Header, ...]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Checkpoint":
        """Map a file, or all parts of a split model given any one of them."""
        given = cls((Path(path),), (read_header(Path(path)),))
        count = given.get("split.count", int, 1)
        if count <= 1:
            return given
        name = _PART.fullmatch(given.path.name)
        if name is None or count > 99999:
            raise given.error(
                f"this is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf"
            )
        parts = tuple(
            given.path.with_name(f"{name[1]}-{i + 1:05}-of-{count:05}.gguf") for i in range(count)
        )
        for number, part in enumerate(parts, 1):
            if not part.exists():
                raise given.error(f"part {number} of {count} is missing: {part}")
        whole = cls(parts, tuple(read_header(part) for part in parts))
        expected = whole.get("split.tensors.count", int, len(whole.tensors))
        if len(whole.tensors) != expected:
            raise whole.error(
                f"its parts hold {len(whole.tensors)} tensors, not {expected}; "
                "they come from different models"
            )
        return whole

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def files(self) -> tuple[ModelFile, ...]:
        return tuple(header.file for header in self.headers)

    @property
    def metadata(self) -> dict[str, Any]:
        return self.headers[0].metadata

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: info for header in self.headers for name, info in header.tensors.items()}

    @property
    def size_bytes(self) -> int:
        return sum(file.opened.size for file in self.files)

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(info.shape) for info in self.tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by their headers and the start of every tensor."""
        digest = hashlib.blake2b(digest_size=16)
        for header in self.headers:
            digest.update(header.file.read(0, len(header.raw)))
            for info in header.tensors.values():
                digest.update(header.file.read(info.start, min(_SAMPLE_BYTES, info.data.size)))
        return digest.hexdigest()

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A single value. With no default, the key is required."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self._missing(key)
        if type(value) is not kind and not (type(value) is int and kind in (float, bool)):
            raise self.error(f"metadata {key} should be of type {kind.__name__}")
        return kind(value)

    def strings(self, key: str) -> list[str]:
        return self._list(key, Strings, "strings").decode()  # type: ignore[no-any-return]

    def array(self, key: str) -> NDArray[Any]:
        return self._list(key, np.ndarray, "numbers")  # type: ignore[no-any-return]

    def weight(self, name: str, *shape: int) -> Weight:
        """A tensor that must have this row-major shape. A vector comes as one row."""
        info = self.tensors.get(name)
        if info is None:
            raise self.error(f"tensor {name} is missing")
        if [n for n in info.shape if n != 1] != [n for n in shape if n != 1]:
            raise self.error(
                f"tensor {name} has shape {list(info.shape[::-1])}, not {list(shape[::-1])}"
            )
        return Weight(name, info.type, info.data.reshape(*(shape[:-1] or (1,)), -1))

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")

    def _list(self, key: str, kind: type, of: str) -> Any:
        if key not in self.metadata:
            raise self._missing(key)
        if not isinstance(self.metadata[key], kind):
            raise self.error(f"metadata {key} should be a list of {of}")
        return self.metadata[key]

    def _missing(self, key: str) -> ModelError:
        return self.error(f"metadata {key} is missing")
