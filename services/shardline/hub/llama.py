"""Converts a model of the Llama architecture."""

from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor

from shardline.hub.source import Config, Source
from shardline.hub.tensors import SUFFIXES, Floats, Tensor, renamed
from shardline.hub.vocabulary import add_vocabulary


def model(writer: gguf.GGUFWriter, source: Source, config: Config) -> dict[str, Tensor]:
    add_keys(writer, source, config)
    return named_tensors(config, source.tensors)


def add_keys(writer: gguf.GGUFWriter, source: Source, config: Config) -> None:
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"its activation is {config['hidden_act']}, not silu.")
    if _rope(config)["rope_type"] not in ("default", "linear", "llama3"):
        raise ValueError(f"its rope scaling, {_rope(config)['rope_type']}, is not converted.")
    _add_shapes(writer, config)
    add_vocabulary(writer, source.tokenizer_folder(), config["vocab_size"])


def named_tensors(config: Config, stored: Mapping[str, LocalTensor]) -> dict[str, Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    used = {name: stored[name] for name in stored if not name.endswith("rotary_emb.inv_freq")}
    tensors = renamed(used, lambda name: names.get_name(name, SUFFIXES))
    if not config.get("tie_word_embeddings") and "output.weight" not in tensors:
        raise ValueError("it has no lm_head.weight, and its embeddings are not tied.")
    for name, tensor in tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            tensors[name] = _with_adjacent_pairs(tensor, _head_size(config))
    if (factors := _llama3_factors(config)) is not None:
        tensors["rope_freqs.weight"] = Tensor(factors.shape, lambda: factors)
    return tensors


def _with_adjacent_pairs(tensor: Tensor, head_size: int) -> Tensor:
    """Rope pairs row i of a head with row i + size / 2 there, and adjacent rows in a GGUF."""

    def read() -> Floats:
        halves = tensor.read().reshape(-1, 2, head_size // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)

    return Tensor(tensor.shape, read)


def _add_shapes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    heads, size, rope = config["num_attention_heads"], _head_size(config), _rope(config)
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


def _llama3_factors(config: Config) -> Floats | None:
    """What each frequency is divided by: 1 for short waves, `factor` for long ones."""
    rope, size = _rope(config), _head_size(config)
    if rope["rope_type"] != "llama3":
        return None
    wavelengths = 2 * np.pi * float(rope["rope_theta"]) ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
