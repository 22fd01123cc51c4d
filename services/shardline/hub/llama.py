"""Writes a Llama-architecture model in the Hugging Face layout as a Q8_0 GGUF file.

What cannot be converted faithfully raises ValueError.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from shardline.hub.progress import progress_class
from shardline.hub.vocabulary import add_vocabulary

Config = Mapping[str, Any]

_SOURCE_TYPES = ("F32", "F16", "BF16")
_Q8_BLOCK = 32


def check_config(config: Config) -> None:
    if config.get("model_type") != "llama":
        raise ValueError(
            f"its architecture is {config.get('model_type')}, and only llama is converted. "
            "Name a GGUF repository of this model."
        )
    if "quantization_config" in config:
        raise ValueError("its weights are already quantized. Name a GGUF repository of this model.")
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"its activation is {config['hidden_act']}, not silu.")
    if _rope(config)["rope_type"] not in ("default", "linear", "llama3"):
        raise ValueError(f"its rope scaling, {_rope(config)['rope_type']}, is not converted.")


def write_gguf(name: str, config: Config, folder: Path, weights: Sequence[Path], out: Path) -> None:
    """Tensors pass through memory one at a time."""
    tensors = _named_tensors(config, weights)
    with closing(gguf.GGUFWriter(out, "llama")) as writer:
        writer.add_name(name.rpartition("/")[2])
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shapes(writer, config)
        add_vocabulary(writer, folder, config["vocab_size"])
        for tensor_name, tensor in tensors.items():
            kind = _stored_type(tensor)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(tensor_name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        factors = _llama3_factors(config)
        if factors is not None:
            writer.add_tensor_info(
                "rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        total = sum(tensor.data_range.size for tensor in tensors.values())
        with progress_class()(desc="Converting", total=total, unit="B", unit_scale=True) as bar:
            for tensor_name, tensor in tensors.items():
                values = _values(tensor_name, tensor, _head_size(config))
                writer.write_tensor_data(gguf.quants.quantize(values, _stored_type(tensor)))
                bar.update(tensor.data_range.size)
        if factors is not None:
            writer.write_tensor_data(factors)


def _named_tensors(config: Config, weights: Sequence[Path]) -> dict[str, LocalTensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for path in weights:
        for source, tensor in SafetensorsLocal(path).tensors.items():
            if source.endswith("rotary_emb.inv_freq"):
                continue
            name = names.get_name(source, try_suffixes=(".weight", ".bias"))
            if name is None or tensor.dtype not in _SOURCE_TYPES:
                raise ValueError(f"{path.name} has the unknown tensor {source} ({tensor.dtype}).")
            if tensor.data_range.offset + tensor.data_range.size > path.stat().st_size:
                raise ValueError(f"{path} is cut short. Delete it, and it is downloaded again.")
            tensors[name] = tensor
    if not config.get("tie_word_embeddings") and "output.weight" not in tensors:
        raise ValueError("it has no lm_head.weight, and its embeddings are not tied.")
    return tensors


def _stored_type(tensor: LocalTensor) -> Type:
    if len(tensor.shape) == 1:
        return Type.F32
    return Type.Q8_0 if tensor.shape[-1] % _Q8_BLOCK == 0 else Type.F16


def _values(name: str, tensor: LocalTensor, head_size: int) -> NDArray[np.float32]:
    raw = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    values = gguf.quants.dequantize(raw, Type[tensor.dtype])
    if ".attn_q." in name or ".attn_k." in name:
        # Rope pairs row i of a head with row i + size / 2 there, and adjacent rows in a GGUF.
        halves = values.reshape(-1, 2, head_size // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)
    return values


def _add_shapes(writer: gguf.GGUFWriter, config: Config) -> None:
    heads, size, rope = config["num_attention_heads"], _head_size(config), _rope(config)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])


def _head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: Config) -> dict[str, Any]:
    """Transformers 5 keeps all of this in `rope_parameters`; older versions spread it out."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = config.get("rope_theta", 10_000)
    return {"rope_theta": theta, "rope_type": given.get("type", "default"), **given}


def _llama3_factors(config: Config) -> NDArray[np.float32] | None:
    """What each frequency is divided by: 1 for short waves, `factor` for long ones."""
    rope, size = _rope(config), _head_size(config)
    if rope["rope_type"] != "llama3":
        return None
    wavelengths = 2 * np.pi * float(rope["rope_theta"]) ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
