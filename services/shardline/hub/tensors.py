"""Tensors on their way from safetensors into a GGUF file. One at a time is in memory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from shardline.hub.progress import progress_class

Floats = NDArray[np.float32]

SUFFIXES = (".weight", ".bias")
_SOURCE_TYPES = ("F32", "F16", "BF16")
_Q8_BLOCK = 32
# These are small, and llama.cpp wants most of them unquantized.
_KEPT_EXACT = ("position_embd.", "token_types.", "cls.", "v.position_embd.", "v.patch_embd.")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    read: Callable[[], Floats]


def renamed(
    stored: Mapping[str, LocalTensor], rename: Callable[[str], str | None]
) -> dict[str, Tensor]:
    tensors = {}
    for source, tensor in stored.items():
        name = rename(source)
        if name is None or tensor.dtype not in _SOURCE_TYPES:
            raise ValueError(f"it has the unknown tensor {source} ({tensor.dtype}).")
        tensors[name] = _lazy(tensor)
    return tensors


def write_tensors(writer: gguf.GGUFWriter, tensors: Mapping[str, Tensor]) -> None:
    """Writes the whole file, after the last key has been added."""
    kinds = {name: _stored_type(name, tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    total = sum(info.nbytes for info in writer.tensors[0].values())
    with progress_class()(desc="Converting", total=total, unit="B", unit_scale=True) as bar:
        for name, tensor in tensors.items():
            data = gguf.quants.quantize(tensor.read(), kinds[name])
            writer.write_tensor_data(data)
            bar.update(data.nbytes)


def _lazy(tensor: LocalTensor) -> Tensor:
    def read() -> Floats:
        raw = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
        return gguf.quants.dequantize(raw, Type[tensor.dtype])

    return Tensor(tensor.shape, read)


def _stored_type(name: str, tensor: Tensor) -> Type:
    if len(tensor.shape) == 1 or name.startswith(_KEPT_EXACT):
        return Type.F32
    return Type.Q8_0 if tensor.shape[-1] % _Q8_BLOCK == 0 else Type.F16
