"""Turns a file's metadata and its family's traits into a ModelConfig."""

import math
from dataclasses import replace

import gguf

from shardline.kernels.backend import MOST_ATTENTION_KINDS
from shardline.kernels.batch import PAGE_TOKENS
from shardline.model.config import (
    CONV_TAPS,
    AttentionConfig,
    DeltaNetConfig,
    DenseConfig,
    ExpertsConfig,
    LatentConfig,
    LayerConfig,
    MambaConfig,
    MixerConfig,
    ModelConfig,
    ShortConvConfig,
)
from shardline.model.keys import Keys
from shardline.model.rope import NO_ROPE, SCALINGS, RopeConfig, RopeOverride, yarn_gain
from shardline.model.traits import Family

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 256  # and twice that, exactly
MAX_EXPERTS = 512
MAX_EXPERTS_USED = 16
MAX_EXPERT_GROUPS = 32


def read_model(
    keys: Keys, family: Family, override: RopeOverride, served_context: int | None
) -> ModelConfig:
    return _Reader(keys, family, override).config(served_context)


class _Reader:
    def __init__(self, keys: Keys, family: Family, override: RopeOverride) -> None:
        self._keys, self._file, self._family, self._override = keys, keys.file, family, override
        self._size, self._real = keys.size, keys.real
        self._hidden = self._size("embedding_length", multiple=32)
        self._heads = self._size("attention.head_count", most=1024)
        blocks = self._size("block_count", most=MAX_LAYERS)
        # Trailing blocks for multi-token prediction take no part in ordinary decoding.
        self._layers = blocks - self._size("nextn_predict_layers", 0, least=0, most=blocks - 1)
        table = self._file.tensors.get("token_embd.weight")
        if table is None:
            raise self._file.error("tensor token_embd.weight is missing")
        self._vocab = table.shape[0]

    def config(self, served_context: int | None) -> ModelConfig:
        family, context = self._family, self._size("context_length", most=1 << 30)
        rope = self._rope(context, served_context or context)
        if self._override.factor or self._override.scaling == "yarn":
            context = max(context, int(rope.original_context * rope.factor))
        if not self._keys.flag("attention.causal", True):
            raise self._file.error(
                "its attention is not causal (attention.causal is false), which is not supported"
            )
        for key in ("moe_latent_size", "attn_logit_softcapping"):
            if self._real(key, 0.0):
                raise self._file.error(f"{self._keys.full(key)} is not supported")
        epsilon = self._real("attention.layer_norm_rms_epsilon")
        plain = LayerConfig(
            None,
            None,
            family.activation,
            family.gated_ffn,
            (family.output_epsilon or epsilon) if family.output_norms else None,
            self._real("residual_scale", 0.0) or 1.0,
            self._size("embedding_length_per_layer_input", 0, least=0, multiple=32),
        )
        if plain.input_width and not family.output_norms:
            raise self._file.error("per-layer inputs are not supported in this architecture")
        mixers = self._share_caches([self._mixer(i, rope) for i in range(self._layers)])
        layers = [replace(plain, mixer=mixer, ffn=self._ffn(i)) for i, mixer in enumerate(mixers)]
        scale = math.sqrt(self._hidden) if family.embeddings == "scaled" else 1.0
        logit_scale = self._real("logit_scale", 0.0) or 1.0
        return ModelConfig(
            architecture=self._keys.architecture,
            vocab=self._vocab,
            hidden=self._hidden,
            context=context,
            epsilon=epsilon,
            rope=rope,
            layers=tuple(layers),
            embedding_scale=self._real("embedding_scale", 0.0) or scale,
            normed_embeddings=family.embeddings == "normed",
            output_norm=f"{family.final_norm}.weight",
            logit_scale=1 / logit_scale if family.divided_logits else logit_scale,
            logit_cap=self._real("final_logit_softcapping", 0.0),
        )

    def _head_size(self) -> int:
        if self._family.latent_attention:
            return self._size("attention.key_length_mla", most=MAX_HEAD_SIZE, multiple=16)
        key, default = "attention.key_length", self._hidden // self._heads
        if self._size(key, default) == 2 * MAX_HEAD_SIZE:
            return 2 * MAX_HEAD_SIZE
        return self._size(key, default, most=MAX_HEAD_SIZE, multiple=16)

    def _rope(self, context: int, served_context: int) -> RopeConfig:
        override, size = self._override, self._head_size()
        stated = self._file.get(self._keys.full("rope.scaling.type"), str, "linear")
        two_tables = "rope_factors_long.weight" in self._file.tensors
        scaling = override.scaling or ("none" if two_tables and stated == "longrope" else stated)
        if scaling not in SCALINGS:
            raise self._file.error(f"rope scaling {scaling!r:.40} is not supported")
        stored = self._real("rope.scaling.factor", self._real("rope.scale_linear", 0.0))
        factor = 1.0 if scaling == "none" else override.factor or stored or 1.0
        magnitude = self._real("rope.scaling.attn_factor", 1.0)
        if scaling == "yarn" and not self._family.latent_attention:
            magnitude *= yarn_gain(factor) / yarn_gain(factor, self._yarn_multiplier() / 10)
        elif scaling == "yarn" and not self._yarn_multiplier():
            magnitude *= yarn_gain(factor)
        original = override.original_context or self._size(
            "rope.scaling.original_context_length", context, most=1 << 30
        )
        divisors = "rope_freqs.weight" if "rope_freqs.weight" in self._file.tensors else None
        if two_tables:
            divisors = f"rope_factors_{'long' if served_context > original else 'short'}.weight"
        return RopeConfig(
            width=self._size("rope.dimension_count", size, most=size, multiple=2),
            adjacent=self._family.adjacent_rope,
            base=self._base(override.base or self._real("rope.freq_base", 1e4)),
            factor=factor,
            yarn=scaling == "yarn",
            original_context=original,
            beta_fast=self._real("rope.scaling.yarn_beta_fast", 0.0) or 32.0,
            beta_slow=self._real("rope.scaling.yarn_beta_slow", 0.0) or 1.0,
            magnitude=magnitude,
            exact_ramp=self._family.exact_yarn,
            divisors=divisors,
            temperature=self._real("attention.temperature_scale", 0.0),
            sections=self._sections(),
        )

    def _sections(self) -> tuple[int, int]:
        key = "rope.dimension_sections"
        if not (self._family.picture_rope and self._keys.has(key)):
            return 0, 0
        return self._size(key, layer=1, least=0), self._size(key, layer=2, least=0)

    def _base(self, base: float) -> float:
        if base <= 1:
            raise self._file.error(f"the rope base must be above 1, not {base}")
        return base

    def _yarn_multiplier(self) -> float:
        """Where this is set, YaRN's gain scales a latent layer's whole scores instead of the turned
        values. In other layers it is the share of that gain to cancel."""
        return self._real("rope.scaling.yarn_log_multiplier", 0.0)

    def _mixer(self, layer: int, rope: RopeConfig) -> MixerConfig | None:
        state = self._family.state
        if self._family.latent_attention:
            return self._latent(rope)
        if state.endswith("delta_net") and self._is_recurrent(layer):
            return self._delta_net()
        least = int(state not in ("mamba", "short_conv"))
        if kv_heads := self._size("attention.head_count_kv", self._heads, layer=layer, least=least):
            return self._attention(layer, kv_heads, rope)
        if self._family.one_branch and self._ffn(layer):
            return None
        if state == "mamba":
            return self._mamba()
        return ShortConvConfig(self._hidden, self._size("shortconv.l_cache", most=CONV_TAPS))

    def _attention(self, layer: int, kv_heads: int, rope: RopeConfig) -> AttentionConfig:
        family, size, window = self._family, self._head_size(), self._window(layer)
        self._size("attention.value_length", size, least=size, most=size)
        if self._heads % kv_heads:
            raise self._file.error(f"{self._heads} heads cannot share {kv_heads} KV heads")
        if window and family.local_rope:
            size = self._size("attention.key_length_swa", size, most=MAX_HEAD_SIZE, multiple=16)
            self._size("attention.value_length_swa", size, least=size, most=size)
            width = self._size("rope.dimension_count_swa", size, most=size, multiple=2)
            base = self._base(self._real("rope.freq_base_swa", 1e4))
            rope = RopeConfig(width, rope.adjacent, base)
        scaled_size = size
        if self._layers == family.hidden_scale_layers:
            scaled_size = max(self._hidden // self._heads, 1)
        norms = family.head_norms
        return AttentionConfig(
            heads=self._heads,
            kv_heads=kv_heads,
            head_size=size,
            rope=rope if self._turns(layer, window) else NO_ROPE,
            scale=self._real("attention.scale", 0.0) or family.score_scale or scaled_size**-0.5,
            window=window,
            head_norms=self._has(layer, "attn_q_norm") if norms == "optional" else norms != "none",
            joint_norms=norms == "joint",
            value_norm=family.value_norm,
            keys_as_values=family.value_norm and not self._has(layer, "attn_v"),
            gated=family.gated_attention,
            sinks=family.sinks,
        )

    def _window(self, layer: int) -> int:
        period, key = self._family.window_period, "attention.sliding_window_pattern"
        if not period:
            return 0
        if self._keys.is_list(key):
            slides = bool(self._keys.listed(key, layer))
        else:
            period = self._size(key, period, least=0)
            slides = not period or (layer + 1) % period != 0
        if not (slides and self._size("attention.sliding_window", 0, least=0)):
            return 0
        return self._size("attention.sliding_window", least=PAGE_TOKENS)

    def _turns(self, layer: int, window: int) -> bool:
        period, where = self._family.unturned_period, self._family.rope
        if where == "stated":
            return self._keys.flag("rope.scaling.finetuned", True)
        if period and (layer + 1) % period == 0:
            return False
        return where == "always" or (where == "sliding" and window > 0)

    def _share_caches(self, mixers: list[MixerConfig | None]) -> list[MixerConfig | None]:
        shared = self._size("attention.shared_kv_layers", 0, least=0, most=self._layers - 1)
        own = {i: mixer for i, mixer in enumerate(mixers) if isinstance(mixer, AttentionConfig)}
        if len({(m.kv_heads, m.head_size, m.window) for m in own.values()}) > MOST_ATTENTION_KINDS:
            raise self._file.error(f"it has more than {MOST_ATTENTION_KINDS} shapes of attention")
        latest: dict[int, int] = {}  # by window
        for i, mixer in own.items():
            if i >= self._layers - shared:
                if mixer.window not in latest:
                    raise self._file.error(f"layer {i} shares a cache, but no layer has its kind")
                lender = own[latest[mixer.window]]
                own[latest[mixer.window]] = replace(lender, lends=True)
                own[i] = replace(mixer, kv_heads=lender.kv_heads, borrows=True)
            latest[mixer.window] = i
        return [own.get(i, mixer) for i, mixer in enumerate(mixers)]

    def _latent(self, rope: RopeConfig) -> LatentConfig:
        size = self._head_size()
        self._size("rope.dimension_count", most=size - 32, multiple=32)
        gain = rope.magnitude * yarn_gain(rope.factor, self._yarn_multiplier())
        return LatentConfig(
            heads=self._heads,
            query_rank=self._size("attention.q_lora_rank", multiple=32),
            latent_size=self._size("attention.kv_lora_rank", most=512, multiple=128),
            plain_size=size - rope.width,
            rope=rope,
            value_size=self._size("attention.value_length_mla", multiple=32),
            scale=(gain**2 if rope.yarn else 1.0) / math.sqrt(size),
        )

    def _is_recurrent(self, layer: int) -> bool:
        if self._keys.has(key := "attention.recurrent_layers"):
            return bool(self._keys.listed(key, layer))
        return (layer + 1) % self._size("full_attention_interval", 4) != 0

    def _delta_net(self) -> DeltaNetConfig:
        self._size("ssm.conv_kernel", least=CONV_TAPS, most=CONV_TAPS)
        key_heads = self._size("ssm.group_count")
        return DeltaNetConfig(
            key_heads,
            self._size("ssm.time_step_rank", multiple=key_heads),
            self._size("ssm.state_size", most=128, multiple=32),
            grouped=self._family.state == "grouped_delta_net",
        )

    def _mamba(self) -> MambaConfig:
        self._size("ssm.conv_kernel", least=CONV_TAPS, most=CONV_TAPS)
        groups = self._size("ssm.group_count")
        heads = self._size("ssm.time_step_rank", multiple=groups)
        width = self._size("ssm.inner_size", multiple=math.lcm(16 * heads, 32))
        state_size = self._size("ssm.state_size", most=256, multiple=32)
        return MambaConfig(heads, width // heads, groups, state_size)

    def _ffn(self, layer: int) -> DenseConfig | ExpertsConfig | None:
        def dense_width(least: int = 1) -> int:
            return self._size("feed_forward_length", layer=layer, least=least, multiple=32)

        family = self._family
        if family.one_branch and not dense_width(0):
            return None
        count = self._size("expert_count", 0, least=0, most=MAX_EXPERTS)
        if not count or layer < self._size("leading_dense_block_count", 0, least=0):
            return DenseConfig(dense_width())
        if family.output_norms and not family.dense_beside_experts:
            raise self._file.error("experts are not supported in this architecture")
        own_key = "expert_" * self._keys.has("expert_feed_forward_length") + "feed_forward_length"
        width = self._size(own_key, layer=layer, multiple=32)
        shared_width = width * self._size("expert_shared_count", 0, least=0)
        if family.gated_shared_expert or self._has(layer, "ffn_up_shexp"):
            key = "expert_shared_feed_forward_length"
            shared_width = self._size(key, shared_width or None, multiple=32)
        used = self._size("expert_used_count", most=min(count, MAX_EXPERTS_USED))
        groups, used_groups = self._expert_groups(count, used)
        return ExpertsConfig(
            count=count,
            used=used,
            width=width,
            sigmoid=self._routes_by_sigmoid(),
            normalize=self._keys.flag("expert_weights_norm", family.normalized_routing),
            scale=self._real("expert_weights_scale", 0.0) or 1.0,
            shared_width=shared_width,
            shared_gated=family.gated_shared_expert,
            groups=groups,
            used_groups=used_groups,
            biased=family.expert_biases,
            dense_width=dense_width() if family.dense_beside_experts else 0,
        )

    def _expert_groups(self, count: int, used: int) -> tuple[int, int]:
        groups = self._size("expert_group_count", 1, least=0, most=MAX_EXPERT_GROUPS)
        if groups <= 1:
            return 1, 1
        if count % groups or count < 2 * groups:
            raise self._file.error(f"{count} experts cannot form {groups} groups of two or more")
        least = math.ceil(used * groups / count)
        return groups, self._size("expert_group_used_count", least=least, most=groups)

    def _routes_by_sigmoid(self) -> bool:
        if self._family.routing == "softmax":
            return False
        if function := self._size("expert_gating_func", 0, least=0, most=2):
            return function == gguf.ExpertGatingFuncType.SIGMOID
        # Early GLM-4.7-Flash files lack the key. Like llama.cpp, know them by their size.
        early_glm = self._layers in (47, 48) and self._vocab == 154880
        return early_glm or self._family.routing == "sigmoid"

    def _has(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}.weight" in self._file.tensors
