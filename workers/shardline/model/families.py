"""Each family's quirks. No other code branches on the architecture's name."""

from dataclasses import replace

from shardline.kernels.backend import Activation
from shardline.model.checkpoint import Checkpoint
from shardline.model.config import ModelConfig
from shardline.model.keys import Keys
from shardline.model.reader import read_model
from shardline.model.rope import RopeOverride
from shardline.model.tensors import check_tensors
from shardline.model.traits import Family

_LLAMA = Family(adjacent_rope=True)
_QWEN3 = Family(head_norms="each")
_QWEN3VL = replace(_QWEN3, picture_rope=True)
_QWEN35 = replace(_QWEN3VL, gated_attention=True, state="delta_net", gated_shared_expert=True)
_GEMMA = Family(
    head_norms="each",
    window_period=6,
    local_rope=True,
    activation=Activation.GELU,
    output_norms=True,
    embeddings="scaled",
)
_GRANITE = replace(_LLAMA, rope="stated", divided_logits=True)
_LFM2 = replace(_QWEN3, state="short_conv", final_norm="token_embd_norm", routing="stated")
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": Family(),
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "qwen3vl": _QWEN3VL,
    "qwen3vlmoe": _QWEN3VL,
    "deepseek2": replace(_LLAMA, latent_attention=True, routing="stated", normalized_routing=False),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3next": replace(_QWEN35, state="grouped_delta_net"),
    "gemma3": replace(_GEMMA, hidden_scale_layers=62),
    "gemma4": replace(_GEMMA, score_scale=1.0, value_norm=True, dense_beside_experts=True),
    "gpt-oss": Family(
        exact_yarn=True,
        window_period=2,
        sinks=True,
        activation=Activation.CLAMPED,
        expert_biases=True,
    ),
    "mistral3": _LLAMA,
    "glm4moe": Family(head_norms="optional", routing="sigmoid", normalized_routing=False),
    "phi3": Family(),
    "minimax-m2": Family(head_norms="joint", routing="stated"),
    "nemotron_h_moe": Family(
        rope="never",
        state="mamba",
        one_branch=True,
        activation=Activation.RELU,
        gated_ffn=False,
        routing="sigmoid",
        normalized_routing=False,
    ),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitehybrid": replace(_GRANITE, state="mamba"),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "muse-glimmer": replace(
        _LLAMA,
        rope="sliding",
        window_period=4,
        head_norms="each",
        gated_attention=True,
        output_norms=True,
        output_epsilon=1e-8,
        embeddings="normed",
    ),
    "smollm3": replace(_LLAMA, unturned_period=4),
    "seed_oss": Family(),
    "ernie4_5": _LLAMA,
}


def read_config(
    checkpoint: Checkpoint, rope: RopeOverride | None = None, context: int | None = None
) -> ModelConfig:
    """The model's shape. It raises ModelError unless every tensor fits that shape.

    `context` is the most tokens that a sequence will have, if that is fewer than the model allows.
    """
    name = checkpoint.get("general.architecture", str)
    if name not in FAMILIES:
        raise checkpoint.error(
            f"unsupported architecture {name!r:.80}; supported: {', '.join(FAMILIES)}"
        )
    config = read_model(Keys(checkpoint, name), FAMILIES[name], rope or RopeOverride(), context)
    check_tensors(checkpoint, config)
    return config
