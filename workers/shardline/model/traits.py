"""What a file's metadata does not say about its model."""

from dataclasses import dataclass
from typing import Literal

from shardline.kernels.backend import Activation


@dataclass(frozen=True)
class Family:
    """Traits are independent of each other."""

    # Positions
    adjacent_rope: bool = False
    rope: Literal["always", "never", "sliding", "stated"] = (
        "always"  # which layers turn their heads
    )
    unturned_period: int = 0  # every so many layers do not
    exact_yarn: bool = False  # the ends of its ramp are not rounded
    picture_rope: bool = False  # pairs turn by time, line and column in turn
    # Attention
    window_period: int = 0  # every so many layers see all tokens. With 0, all layers do.
    local_rope: bool = False  # sliding layers have a base of their own, and no scaling
    head_norms: Literal["none", "each", "optional", "joint"] = "none"
    value_norm: bool = False
    score_scale: float = 0.0  # in place of 1 / sqrt(head size)
    hidden_scale_layers: int = 0  # with so many layers, scores take 1 / sqrt(hidden / heads)
    latent_attention: bool = False
    gated_attention: bool = False
    sinks: bool = False
    # Other mixers. DeltaNet is in most layers, and the others in those without KV heads.
    state: Literal["none", "delta_net", "grouped_delta_net", "mamba", "short_conv"] = "none"
    one_branch: bool = False  # a layer has a mixer or a feed-forward network
    # Feed-forward networks
    activation: Activation = Activation.SILU
    gated_ffn: bool = True
    routing: Literal["softmax", "sigmoid", "stated"] = "softmax"
    normalized_routing: bool = True  # unless the file says
    gated_shared_expert: bool = False
    expert_biases: bool = False
    dense_beside_experts: bool = False
    # The residual stream
    output_norms: bool = False  # of each branch
    output_epsilon: float = 0.0  # theirs, if it is not the file's
    embeddings: Literal["plain", "scaled", "normed"] = "plain"
    final_norm: str = "output_norm"
    divided_logits: bool = False  # by `logit_scale`
