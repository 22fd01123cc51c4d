"""One layer: a mixer and a feed-forward network, each behind a norm."""

from shardline.kernels.backend import Frame, Rope
from shardline.model.config import (
    AttentionConfig,
    DeltaNetConfig,
    DenseConfig,
    LatentConfig,
    LayerConfig,
)
from shardline.model.ffn import Dense, Experts
from shardline.model.loader import Loader
from shardline.model.mixers import Attention, DeltaNet, LatentAttention


class Layer:
    def __init__(self, load: Loader, config: LayerConfig, rope: Rope) -> None:
        mixer: Attention | LatentAttention | DeltaNet
        match config.mixer:
            case AttentionConfig():
                mixer = Attention(load, config.mixer, rope)
            case LatentConfig():
                mixer = LatentAttention(load, config.mixer, rope)
            case DeltaNetConfig():
                mixer = DeltaNet(load, config.mixer)
        ffn = Dense(load) if isinstance(config.ffn, DenseConfig) else Experts(load, config.ffn)
        self._ops = load.backend
        self._halves = (load.norm("attn_norm"), mixer), (load.norm("ffn_norm"), ffn)

    def __call__(self, frame: Frame) -> None:
        for norm, half in self._halves:
            half(frame, self._ops.norm(frame.hidden, norm))
            self._ops.release()
