"""A model's shape, in terms that no longer mention its family."""

from dataclasses import dataclass

from shardline.model.rope import RopeConfig

CONV_TAPS = 4


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    head_norms: bool
    gated: bool


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. A query head is `plain_size` values and then the turned ones."""

    heads: int
    query_rank: int
    latent_size: int
    plain_size: int
    rope_size: int
    value_size: int
    scale: float


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    head_size: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.head_size + self.value_width

    @property
    def conv_floats(self) -> int:
        return (CONV_TAPS - 1) * self.qkv_width

    @property
    def state_floats(self) -> int:
        return self.value_width * self.head_size


@dataclass(frozen=True)
class DenseConfig:
    width: int


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    used: int
    width: int
    sigmoid: bool
    normalize: bool
    scale: float
    shared_width: int  # 0 for no shared expert
    shared_gated: bool


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig | LatentConfig | DeltaNetConfig
    ffn: DenseConfig | ExpertsConfig


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab: int
    hidden: int
    context: int
    epsilon: float
    rope: RopeConfig
    layers: tuple[LayerConfig, ...]

    @property
    def recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetConfig) for layer in self.layers)
