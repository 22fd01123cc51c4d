"""The memory that shards of a model take, measured by building them on back ends that only count.

A planner asks about every range of layers at many sizes. So each kind of layer is measured once,
and a shard is the sum of its layers and of the rest.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np

from shardline.kernels.backend import Backend
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.caches import CacheSizes
from shardline.kernels.dry import Dry, DryGpu
from shardline.kernels.formats import native_type
from shardline.model.checkpoint import Checkpoint
from shardline.model.common import Common
from shardline.model.config import ModelConfig
from shardline.model.drafter import Drafter
from shardline.model.encoder.bert import Bert
from shardline.model.encoder.config import read_bert_config
from shardline.model.header import TensorInfo
from shardline.model.host import HEAD, TABLE, HostShare
from shardline.model.layer import Layer
from shardline.model.loader import Loader
from shardline.model.shard import Shard
from shardline.model.tensors import layer_weights, shared_weights

LEAST_LIMITS = Limits(step_tokens=1, outputs=1, pages=0, slots=0, context=1)


class Held(NamedTuple):
    """Bytes of a GPU's stage."""

    card: int
    host: int


class DryRun:
    def __init__(
        self, checkpoint: Checkpoint, config: ModelConfig, drafter: Drafter | None = None
    ) -> None:
        self._drafter = drafter and replace(drafter, checkpoint=_hollow(drafter.checkpoint))
        self._drafter_run = drafter and DryRun(drafter.checkpoint, drafter.config)
        self._checkpoint, self._config = _hollow(checkpoint), config
        self._weights = [
            layer_weights(self._checkpoint, config, i) for i in range(len(config.layers))
        ]
        # A layer's weights depend on their types, its scratch on which of them are quantized, and
        # its caches on neither. Each list gives every layer the first one that is like it.
        self._like_weights = self._first_alike(lambda type_: type_)
        self._like_scratch = self._first_alike(lambda type_: gguf.GGML_QUANT_SIZES[type_][0] > 1)
        self._like_caches = self._first_alike(lambda type_: None)
        self._layer_bytes, self._added_bytes = cache(self._load_layer), cache(self._load_shard)
        self._matrix_bytes = cache(self._load_matrices)
        self._cache_sizes, self.allocation_bytes = cache(self._load_caches), cache(self._allocate)
        self._hybrids: dict[Hashable, Held] = {}

    def weight_bytes(self, dry: Dry) -> list[int]:
        """Of each layer."""
        return [self._layer_bytes(dry, LEAST_LIMITS, layer) for layer in self._like_weights]

    def cache_bytes(self, dry: Dry, limits: Limits) -> list[int]:
        """Of each layer's pages and slots."""
        full = replace(LEAST_LIMITS, pages=limits.pages, slots=limits.slots, kv_type=limits.kv_type)
        full = replace(full, drafts=limits.drafts)
        sizes = {
            layer: self._layer_bytes(dry, full, layer) - self._layer_bytes(dry, LEAST_LIMITS, layer)
            for layer in set(self._like_caches)
        }
        return [sizes[layer] for layer in self._like_caches]

    def cache_sizes(self, dry: Dry, kv_type: str) -> list[CacheSizes]:
        """Of each layer."""
        return [self._cache_sizes(dry, kv_type, layer) for layer in self._like_caches]

    def other_bytes(self, dry: Dry, limits: Limits, first: bool, last: bool) -> int:
        """An empty back end, the token table, the head, and scratch enough for any layer."""
        empty = dry(limits, self._config.hidden).memory_bytes()
        uncached = replace(limits, pages=0, slots=0, context=1)
        drafting = self._drafter_cache_bytes(dry, limits) if last else 0
        return empty + self._added_bytes(dry, uncached, first, last) + drafting

    def block_sizes(self, dry: Dry, kv_type: str) -> CacheSizes:
        """What an MTP block adds to the last stage's pages and slots."""
        if not (self._drafter and self._drafter_run and self._drafter.is_block):
            return CacheSizes()
        (layer,), state = self._drafter_run.cache_sizes(dry, kv_type), 4 * self._config.hidden
        return CacheSizes(layer.page + state, PAGE_TOKENS * state)

    def moved_bytes(self, dry: DryGpu, host: HostShare) -> list[Held]:
        """What each layer's host matrices would take on the card, and take on the host."""
        return [self._moved(dry, layer, host) for layer in range(len(self._weights))]

    def hybrid_bytes(
        self, dry: DryGpu, limits: Limits, first: bool, last: bool, host: HostShare
    ) -> Held:
        """`other_bytes`, for a stage that has matrices on the host."""
        kinds: dict[Hashable, int] = {}
        for layer in range(len(self._weights)):
            moved = self._moved_names(layer, host)
            kinds.setdefault(
                (self._like_weights[layer], moved) if moved else self._like_scratch[layer], layer
            )
        whole, limits = limits, replace(limits, pages=0, context=1)
        key = (
            dry,
            limits,
            first,
            last,
            frozenset(kinds),
            host.matrices & {TABLE, HEAD},
            host.streams,
        )
        if key not in self._hybrids:
            self._hybrids[key] = self._load_hybrid(
                dry, limits, first, last, host, [*kinds.values()]
            )
        card, beside = self._hybrids[key]
        if last:
            card += self._drafter_cache_bytes(dry, whole) - self._drafter_cache_bytes(dry, limits)
        return Held(card, beside)

    def _drafter_cache_bytes(self, dry: Dry, limits: Limits) -> int:
        if not (self._drafter and self._drafter_run):
            return 0
        if not self._drafter.is_block:
            return sum(self._drafter_run.cache_bytes(dry, self._drafter.limits(limits)))
        backend = dry(
            replace(LEAST_LIMITS, pages=limits.pages, slots=limits.slots), self._config.hidden
        )
        before = backend.memory_bytes()
        backend.trail()
        return backend.memory_bytes() - before + sum(self._drafter_run.cache_bytes(dry, limits))

    def _moved_names(self, layer: int, host: HostShare) -> tuple[str, ...]:
        products = self._weights[layer].products()
        return tuple(name for name, weight in products.items() if weight.name in host.matrices)

    def _moved(self, dry: DryGpu, layer: int, host: HostShare) -> Held:
        names = self._moved_names(layer, host)
        sizes = [self._matrix_bytes(dry, self._like_weights[layer])[name] for name in names]
        return Held(sum(size.card for size in sizes), sum(size.host for size in sizes))

    def _load_matrices(self, dry: DryGpu, layer: int) -> dict[str, Held]:
        backend, weights = dry.hybrid(LEAST_LIMITS, self._config.hidden, True), self._weights[layer]
        sizes = {}
        for name, weight in weights.products().items():
            card, host = backend.memory_bytes(), backend.host_bytes()
            load = Loader(backend, weights, 0, lambda size: None)
            load.matrix(name)
            card = backend.memory_bytes() - card
            replace(load, host_matrices=frozenset([weight.name])).finished(name)
            sizes[name] = Held(card, backend.host_bytes() - host)
        return sizes

    def _load_hybrid(
        self,
        dry: DryGpu,
        limits: Limits,
        first: bool,
        last: bool,
        host: HostShare,
        layers: list[int],
    ) -> Held:
        backend = dry.hybrid(limits, self._config.hidden, host.streams)
        host = replace(host, cached_layers=0)
        drafter = self._drafter if last else None
        Shard(
            self._checkpoint, self._config, layers, first, last, backend, host=host, drafter=drafter
        )
        weights, caches = self.weight_bytes(dry), self.cache_bytes(dry, limits)
        moved = self.moved_bytes(dry, host)
        card = sum(weights[layer] + caches[layer] - moved[layer].card for layer in layers)
        beside = sum(moved[layer].host for layer in layers)
        return Held(backend.memory_bytes() - card, backend.host_bytes() - beside)

    def _load_layer(self, dry: Dry, limits: Limits, layer: int) -> int:
        return self._add_layer(dry(limits, self._config.hidden), layer)

    def _load_caches(self, dry: Dry, kv_type: str, layer: int) -> CacheSizes:
        backend = dry(replace(LEAST_LIMITS, kv_type=kv_type), self._config.hidden)
        self._add_layer(backend, layer)
        return backend.cache_sizes()

    def _allocate(self, dry: Dry, size: int) -> int:
        """What the device gives for one cache of that many bytes."""
        backend = dry(replace(LEAST_LIMITS, slots=1), self._config.hidden)
        before = backend.memory_bytes()
        backend.slots(size // 4)
        return backend.memory_bytes() - before

    def _add_layer(self, backend: Backend, layer: int) -> int:
        config = self._config
        common = Common.load(backend, config, shared_weights(self._checkpoint, config))
        before = backend.memory_bytes()
        load = Loader(backend, self._weights[layer], config.epsilon, lambda size: None)
        Layer(load, config.layers[layer], common)
        return backend.memory_bytes() - before

    def _load_shard(self, dry: Dry, limits: Limits, first: bool, last: bool) -> int:
        """What a shard adds to its back end, besides its layers."""
        backend, layers = dry(limits, self._config.hidden), list(dict.fromkeys(self._like_scratch))
        before = backend.memory_bytes()
        drafter = self._drafter if last else None
        Shard(self._checkpoint, self._config, layers, first, last, backend, drafter=drafter)
        weights = sum(self._layer_bytes(dry, LEAST_LIMITS, layer) for layer in layers)
        return backend.memory_bytes() - before - weights

    def _first_alike(self, trait: Callable[[gguf.GGMLQuantizationType], Hashable]) -> list[int]:
        firsts: dict[Hashable, int] = {}
        kinds = (
            (config, *(trait(weight.type) for weight in weights.all()))
            for config, weights in zip(self._config.layers, self._weights, strict=True)
        )
        return [firsts.setdefault(kind, layer) for layer, kind in enumerate(kinds)]


def encoder_bytes(checkpoint: Checkpoint, dry: Dry, step_tokens: int) -> int:
    """Of a stage that holds an encoder, with what any process on its device takes."""
    encoder = Bert(checkpoint, read_bert_config(checkpoint), dry.stack, step_tokens)
    return encoder.backend.memory_bytes() + dry.runtime_bytes


def _hollow(checkpoint: Checkpoint) -> Checkpoint:
    """Tensors in the types that they are loaded as, whose bytes are all one and the same."""

    def hollow(info: TensorInfo) -> TensorInfo:
        type_ = native_type(info.type)
        size = math.prod(gguf.quant_shape_to_byte_shape(info.shape, type_))
        # In any type, these bytes are finite numbers other than zero.
        return replace(info, type=type_, data=np.broadcast_to(np.uint8(0x3C), size))

    headers = (
        replace(header, tensors={name: hollow(info) for name, info in header.tensors.items()})
        for header in checkpoint.headers
    )
    return replace(checkpoint, headers=tuple(headers))
