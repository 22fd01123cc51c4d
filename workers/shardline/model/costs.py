"""What each part of a model takes in memory and reads per token, known without loading it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import gguf

from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.cuda import footprint
from shardline.kernels.formats import NATIVE_TYPES, native_type
from shardline.kernels.weight import Weight
from shardline.model.checkpoint import Checkpoint
from shardline.model.config import (
    AttentionConfig,
    DeltaNetConfig,
    ExpertsConfig,
    LatentConfig,
    LayerConfig,
    ModelConfig,
)
from shardline.model.tensors import layer_weights, shared_weights

_KV_BYTES = {"f16": 2.0, "q8_0": 34 / 32}


@dataclass(frozen=True)
class Cost:
    """One layer, the embedding table or the output head, in bytes."""

    cpu_bytes: int
    gpu_bytes: int
    read_bytes: int  # weights read for one token
    page_bytes: int = 0  # per page of the KV pool
    slot_bytes: int = 0  # per slot of recurrent state


@dataclass(frozen=True)
class Widening:
    """Tensors of a type with no kernel, which are held as F16."""

    type: str
    tensors: int
    extra_bytes: int


@dataclass(frozen=True)
class ModelCosts:
    config: ModelConfig
    embedding: Cost
    layers: tuple[Cost, ...]
    head: Cost
    tied: bool  # a stage with both ends holds only `head`
    widened: tuple[Widening, ...]
    largest_matrix: int  # in weights, of those that a GPU may expand for a long prompt

    def scratch_bytes(self, limits: Limits, gpu: bool, last: bool) -> int:
        """A stage's activations and logits, and on a GPU its context and libraries too."""
        config = self.config
        per_token = max(_scratch_floats(layer, config.hidden) for layer in set(config.layers))
        # A GPU's sampler keeps a list of candidate ids beside each row of logits.
        logits = limits.outputs * config.vocab * (1 + gpu) * last
        floats = limits.step_tokens * config.hidden + max(limits.step_tokens * per_token, logits)
        expanded = min(2 * self.largest_matrix, footprint.MAX_EXPANDED_BYTES)
        return 4 * floats + (footprint.FIXED_BYTES + expanded) * gpu


def model_costs(checkpoint: Checkpoint, config: ModelConfig, kv_type: str = "f16") -> ModelCosts:
    for mixer in {layer.mixer for layer in config.layers}:
        if kv_type == "q8_0" and isinstance(mixer, AttentionConfig) and mixer.head_size % 32:
            raise checkpoint.error(
                f"a q8_0 KV cache needs heads of a multiple of 32, not {mixer.head_size}; use f16"
            )
    shared = shared_weights(checkpoint, config)
    tied = shared.output is shared.table
    everything = [shared.table, *[shared.output] * (not tied)]
    layers, largest_matrix = [], 0
    for index, layer in enumerate(config.layers):
        weights = layer_weights(checkpoint, config, index)
        products = [*weights.matrices.values(), *weights.stacks.values()]
        everything += products
        largest_matrix = max(largest_matrix, *map(_count, weights.matrices.values()))
        vectors = sum(4 * _count(weight) for weight in weights.vectors.values())
        held = vectors + sum(map(_cpu_bytes, products))
        unread = 0
        if isinstance(layer.ffn, ExpertsConfig):
            experts = sum(_cpu_bytes(w) for name, w in weights.stacks.items() if "_exps" in name)
            unread = experts - experts * layer.ffn.used // layer.ffn.count
        layers.append(
            Cost(
                held,
                vectors + sum(map(footprint.matrix_bytes, products)),
                held - unread,
                math.ceil(PAGE_TOKENS * _cached_values(layer) * _KV_BYTES[kv_type]),
                4 * _state_floats(layer),
            )
        )
    head = _cpu_bytes(shared.output)
    return ModelCosts(
        config,
        Cost(_cpu_bytes(shared.table), footprint.matrix_bytes(shared.table), 0),
        tuple(layers),
        Cost(head, footprint.matrix_bytes(shared.output), head),
        tied,
        _widenings(everything),
        largest_matrix,
    )


def _count(weight: Weight) -> int:
    return weight.groups * weight.rows * weight.width


def _cpu_bytes(weight: Weight) -> int:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[native_type(weight)]
    return _count(weight) // block_weights * block_bytes


def _widenings(weights: Iterable[Weight]) -> tuple[Widening, ...]:
    by_type: dict[str, list[Weight]] = {}
    for weight in weights:
        if weight.type not in NATIVE_TYPES:
            by_type.setdefault(weight.type.name, []).append(weight)
    return tuple(
        Widening(
            name, len({w.name for w in group}), sum(_cpu_bytes(w) - w.data.size for w in group)
        )
        for name, group in by_type.items()
    )


def _cached_values(layer: LayerConfig) -> int:
    match mixer := layer.mixer:
        case AttentionConfig():
            return 2 * mixer.kv_heads * mixer.head_size
        case LatentConfig():
            return mixer.latent_size + mixer.rope_size
        case DeltaNetConfig():
            return 0


def _state_floats(layer: LayerConfig) -> int:
    mixer = layer.mixer
    return mixer.conv_floats + mixer.state_floats if isinstance(mixer, DeltaNetConfig) else 0


def _scratch_floats(layer: LayerConfig, hidden: int) -> int:
    """A bound on one token's tensors in either half of a layer."""
    match mixer := layer.mixer:
        case AttentionConfig():
            mixing = (3 * mixer.heads + 2 * mixer.kv_heads) * mixer.head_size
        case LatentConfig():
            mixing = mixer.heads * (3 * mixer.latent_size + 4 * mixer.plain_size + mixer.value_size)
        case DeltaNetConfig():
            mixing = 2 * mixer.qkv_width + 3 * mixer.value_width
    ffn = layer.ffn
    inner = 5 * ffn.width // 2
    if isinstance(ffn, ExpertsConfig):
        inner = ffn.used * (ffn.width + hidden) + 3 * ffn.shared_width + ffn.count
    return hidden + max(mixing, inner)
