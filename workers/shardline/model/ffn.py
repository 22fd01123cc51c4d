"""Feed-forward networks. Each adds its result to the residual stream."""

from shardline.kernels.backend import Frame, Router, Tensor
from shardline.model.config import ExpertsConfig
from shardline.model.loader import Loader

_PARTS = ("ffn_gate", "ffn_up", "ffn_down")


class Dense:
    def __init__(self, load: Loader, suffix: str = "") -> None:
        self._ops = load.backend
        self._gate, self._up, self._down = load.matrices(*(part + suffix for part in _PARTS))

    def __call__(self, frame: Frame, x: Tensor, gate: Tensor | None = None) -> None:
        inner = self._ops.gated_linear(x, self._gate, self._up)
        self._ops.add_linear(frame, inner, self._down, gate)


class Experts:
    """Routed experts, and perhaps a shared one that every token takes."""

    def __init__(self, load: Loader, config: ExpertsConfig) -> None:
        self._ops = load.backend
        self._scorers = load.matrices("ffn_gate_inp", *["ffn_gate_inp_shexp"] * config.shared_gated)
        bias = load.vector("exp_probs_b.bias") if load.has("exp_probs_b.bias") else None
        self._router = Router(config.used, config.sigmoid, bias, config.normalize, config.scale)
        self._gate, self._up, self._down = load.matrices(*(f"{part}_exps" for part in _PARTS))
        self._shared = Dense(load, "_shexp") if config.shared_width else None

    def __call__(self, frame: Frame, x: Tensor) -> None:
        ops = self._ops
        logits, *shared_gate = ops.linear(x, self._scorers)
        picks = ops.route(frame, logits, self._router)
        ops.add_experts(frame, x, picks, self._gate, self._up, self._down)
        if self._shared:
            self._shared(frame, x, *shared_gate)
