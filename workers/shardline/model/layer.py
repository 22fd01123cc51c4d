"""One layer: a mixer and a feed-forward network, each behind a norm."""

from collections.abc import Callable

from shardline.kernels.backend import Frame, Norm, Tensor
from shardline.model.common import Common
from shardline.model.config import (
    AttentionConfig,
    DeltaNetConfig,
    DenseConfig,
    ExpertsConfig,
    LatentConfig,
    LayerConfig,
    MambaConfig,
    ShortConvConfig,
)
from shardline.model.ffn import Dense, DenseAndExperts, Experts, TokenInput
from shardline.model.loader import Loader
from shardline.model.mixers import Attention, DeltaNet, LatentAttention, Mamba, ShortConv
from shardline.model.outlet import Outlet

Half = Callable[[Frame, Tensor], None]


class Layer:
    def __init__(self, load: Loader, config: LayerConfig, common: Common) -> None:
        self._ops = load.backend
        # This multiplies the layer's whole result, so it goes with the last branch.
        keep = float(load.floats(name)[0]) if load.has(name := "layer_output_scale") else 1.0
        halves = {
            "attn_norm": _mixer(load, config, common),
            "ffn_norm": _ffn(load, config, 1.0 if config.input_width else keep),
        }
        self._halves = [(load.norm(name), half) for name, half in halves.items() if half]
        self._input = TokenInput(load, config, common, keep) if config.input_width else None

    def __call__(self, frame: Frame, final: bool = False) -> None:
        """Only the head reads the result of a `final` layer."""
        for norm, half in self._halves:
            if final and isinstance(half, Dense):
                self._ops.spare_other_rows(frame)
            half(frame, self._ops.norm(frame.hidden, norm))
            self._ops.release()
        if self._input:
            self._input(frame)
            self._ops.release()

    def store(self, frame: Frame, x: Tensor) -> None:
        """Only cache the keys and values that it would have for the residual stream `x`."""
        norm, mixer = self._halves[0]
        assert isinstance(mixer, Attention | LatentAttention)
        mixer.store(frame, self._ops.norm(x, norm))


def _mixer(load: Loader, layer: LayerConfig, common: Common) -> Half | None:
    def outlet(name: str) -> Outlet:
        norm = _output_norm(load, layer, "post_attention_norm")
        return Outlet(load, name, layer.branch_scale, norm)

    match layer.mixer:
        case AttentionConfig():
            return Attention(load, layer.mixer, common, outlet("attn_output"))
        case LatentConfig():
            rope = common.ropes[layer.mixer.rope]
            return LatentAttention(load, layer.mixer, rope, outlet("attn_output"))
        case DeltaNetConfig():
            return DeltaNet(load, layer.mixer, outlet("ssm_out"))
        case MambaConfig():
            return Mamba(load, layer.mixer, outlet("ssm_out"))
        case ShortConvConfig():
            return ShortConv(load, layer.mixer, outlet("shortconv.out_proj"))
    return None


def _ffn(load: Loader, layer: LayerConfig, keep: float) -> Half | None:
    norm = _output_norm(load, layer, "post_ffw_norm", keep)
    match layer.ffn:
        case DenseConfig():
            return Dense(load, layer, "", norm, keep)
        case ExpertsConfig() if norm:
            return DenseAndExperts(load, layer, layer.ffn, norm, keep)
        case ExpertsConfig():
            return Experts(load, layer, layer.ffn)
    return None


def _output_norm(load: Loader, layer: LayerConfig, name: str, scale: float = 1.0) -> Norm | None:
    if layer.output_epsilon is None:
        return None
    return Norm(load.norm(name, scale).gain, layer.output_epsilon)
