#!/usr/bin/env python3
"""Write a GGUF with a well-known model's exact shapes and Q4_K_M type mix, and random weights.

Speed depends on shapes and types, not on what the weights mean, so these files stand in for
the real ones in benchmarks. Weights have zero mean and unit gain, which keeps activations
finite and spreads tokens over experts. The text they generate is noise. Projectors are F16.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

Spec = tuple[str, tuple[int, ...], Q]  # a tensor's name, row-major shape and type

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Where a block keeps its float16 scales, if not in its first two bytes only.
SCALE_OFFSETS = {
    **dict.fromkeys((Q.Q4_1, Q.Q5_1, Q.Q4_K, Q.Q5_K), (0, 2)),
    Q.Q2_K: (80, 82), Q.Q3_K: (108,), Q.Q6_K: (208,), Q.TQ1_0: (52,), Q.TQ2_0: (64,),
}  # fmt: skip


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int  # of dense layers
    vocab: int
    rope_base: float
    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 0
    query_rank: int = 0  # deepseek2
    delta_heads: tuple[int, int] = (0, 0)  # qwen35: key heads and value heads
    tied: bool = False
    context: int = 131072
    window: int = 0
    mtp: bool = False  # an MTP block after the layers


SHAPES = {
    "llama-1b": Shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, 5e5),
    "llama-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, 5e5),
    "llama-70b": Shape("llama", 80, 8192, 64, 8, 128, 28672, 128256, 5e5),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 6144, 151936, 1e7, 128, 8, 768),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 20, 1, 256, 10240, 154880, 1e6, 64, 4, 1536, 768),
    "qwen3.5-0.8b": Shape(
        "qwen35", 24, 1024, 8, 2, 256, 3584, 248320, 1e7, delta_heads=(16, 16), tied=True
    ),
    "qwen3.6-27b": Shape("qwen35", 64, 5120, 24, 4, 256, 17408, 248320, 1e7, delta_heads=(16, 48)),
    "gemma3-12b": Shape("gemma3", 48, 3840, 16, 8, 256, 15360, 262208, 1e6, tied=True, window=1024),
    "gpt-oss-20b": Shape(
        "gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 1.5e5, 32, 4, 2880, window=128
    ),
}


@dataclass(frozen=True)
class Projector:
    kind: str
    blocks: int
    width: int
    heads: int
    ffn: int
    patch: int
    side: int  # of the table of positions, in patches
    merge: int
    output: int  # the text model's width
    deepstack: tuple[int, ...] = ()


PROJECTORS = {
    "mmproj-qwen3-vl-30b-a3b": Projector(
        "qwen3vl_merger", 27, 1152, 16, 4304, 16, 48, 2, 2048, (8, 16, 24)
    ),
    "mmproj-qwen3.6-27b": Projector("qwen3vl_merger", 27, 1152, 16, 4304, 16, 48, 2, 5120),
    "mmproj-gemma3-12b": Projector("gemma3", 27, 1152, 16, 4304, 14, 64, 4, 3840),
    "mmproj-smolvlm-256m": Projector("idefics3", 12, 768, 12, 3072, 16, 32, 4, 576),
}


def metadata(s: Shape) -> dict[str, Any]:
    own: dict[str, Any] = {
        "context_length": s.context,
        "block_count": s.layers + s.mtp,
        "embedding_length": s.hidden,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_size,
        "attention.value_length": s.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": s.head_size,
        "rope.freq_base": s.rope_base,
    }
    if s.mtp:
        own["nextn_predict_layers"] = 1
    if s.experts:
        own["expert_count"], own["expert_used_count"] = s.experts, s.experts_used
        own["expert_feed_forward_length"] = s.expert_ffn
    if s.window:
        own["attention.sliding_window"] = s.window
    if s.arch == "gemma3":
        own |= {
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
            "rope.freq_base_swa": 1e4,
        }
    if s.arch == "gpt-oss":
        own |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
        own["rope.scaling.original_context_length"] = 4096
    if s.arch.startswith("qwen3vl"):
        own["rope.dimension_sections"] = [24, 20, 20, 0]
    if s.arch == "deepseek2":
        own |= {
            "attention.key_length": 576, "attention.value_length": 512,
            "attention.key_length_mla": s.head_size, "attention.value_length_mla": s.head_size,
            "attention.q_lora_rank": s.query_rank, "attention.kv_lora_rank": 512,
            "rope.dimension_count": 64, "leading_dense_block_count": 1, "expert_shared_count": 1,
            "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.8,
        }  # fmt: skip
    if s.arch.startswith("qwen35"):
        own |= {
            "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": s.delta_heads[0],
            "ssm.time_step_rank": s.delta_heads[1], "ssm.inner_size": 128 * s.delta_heads[1],
            "full_attention_interval": 4, "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
        }  # fmt: skip
    if s.arch == "qwen35moe":
        own["expert_shared_feed_forward_length"] = s.expert_ffn
    return {f"{s.arch}.{key}": value for key, value in own.items()} | vocabulary(s.vocab)


def vocabulary(size: int) -> dict[str, Any]:
    """Byte-level BPE: 256 byte tokens, one merge, filler words, two control tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(c) for c in printable] + [chr(256 + n) for n in range(256 - len(printable))]
    tokens.append("Ġt")
    tokens += [f"Ġw{n}" for n in range(size - len(tokens) - 2)]
    kinds = [int(gguf.TokenType.NORMAL)] * (size - 2) + [int(gguf.TokenType.CONTROL)] * 2
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [*tokens, "<|im_start|>", "<|im_end|>"],
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["Ġ t"],
        "tokenizer.ggml.bos_token_id": size - 2,
        "tokenizer.ggml.eos_token_id": size - 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def tensors(s: Shape, only: Q | None = None) -> Iterator[Spec]:
    """Every tensor, with matrices in Q4_K_M's mix of types or in `only` one."""
    specs = [("token_embd", (s.vocab, s.hidden), Q.Q6_K if s.tied else Q.Q4_K)]
    eighth = s.layers // 8
    for i in range(s.layers + s.mtp):
        six_bits = i < eighth or i >= 7 * eighth or (i - eighth) % 3 == 2
        wide = Q.Q6_K if six_bits else Q.Q4_K
        layer = [*_mixer(s, i, wide), *_ffn(s, i, wide)]
        if i == s.layers:
            layer += [(f"nextn.{n}norm", (s.hidden,), Q.F32) for n in ("e", "h", "shared_head_")]
            layer.append(("nextn.eh_proj", (s.hidden, 2 * s.hidden), Q.Q8_0))
        specs += [(f"blk.{i}.{name}", shape, kind) for name, shape, kind in layer]
    specs.append(("output_norm", (s.hidden,), Q.F32))
    specs += [] if s.tied else [("output", (s.vocab, s.hidden), Q.Q6_K)]
    for name, shape, kind in specs:
        if s.arch == "gpt-oss" and kind != Q.F32:  # as it is published
            kind = Q.MXFP4 if name.endswith("_exps") else Q.Q8_0
        kind = only if only is not None and kind != Q.F32 else kind
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = Q.Q8_0 if kind == Q.Q6_K else Q.Q5_0
        yield name if name.endswith((".bias", "ssm_a")) else f"{name}.weight", shape, kind


def _mixer(s: Shape, layer: int, wide: Q) -> Iterator[Spec]:
    hybrid, width = s.arch.startswith("qwen35"), s.heads * s.head_size
    yield "attn_norm", (s.hidden,), Q.F32
    if hybrid and (layer + 1) % 4 and layer < s.layers:
        key_heads, heads = s.delta_heads
        yield "attn_qkv", (128 * (2 * key_heads + heads), s.hidden), wide
        yield "attn_gate", (128 * heads, s.hidden), Q.Q4_K
        yield "ssm_beta", (heads, s.hidden), Q.Q4_K
        yield "ssm_alpha", (heads, s.hidden), Q.Q4_K
        yield "ssm_conv1d", (128 * (2 * key_heads + heads), 4), Q.F32
        yield "ssm_a", (heads,), Q.F32
        yield "ssm_dt.bias", (heads,), Q.F32
        yield "ssm_norm", (128,), Q.F32
        yield "ssm_out", (s.hidden, 128 * heads), Q.Q4_K
        return
    if s.arch == "deepseek2":
        yield "attn_q_a", (s.query_rank, s.hidden), Q.Q4_K
        yield "attn_q_a_norm", (s.query_rank,), Q.F32
        yield "attn_q_b", (width, s.query_rank), Q.Q4_K
        yield "attn_kv_a_mqa", (576, s.hidden), Q.Q4_K
        yield "attn_kv_a_norm", (512,), Q.F32
        yield "attn_k_b", (s.heads, 512, s.head_size - 64), Q.Q4_K
        yield "attn_v_b", (s.heads, s.head_size, 512), Q.Q4_K
    else:
        kv_width = s.kv_heads * s.head_size
        for name, rows in (("q", width * (1 + hybrid)), ("k", kv_width), ("v", kv_width)):
            yield f"attn_{name}", (rows, s.hidden), wide if name == "v" else Q.Q4_K
            if s.arch in ("qwen2", "gpt-oss"):
                yield f"attn_{name}.bias", (rows,), Q.F32
            if s.arch.startswith(("qwen3", "gemma")) and name != "v":
                yield f"attn_{name}_norm", (s.head_size,), Q.F32
    yield "attn_output", (s.hidden, width), Q.Q4_K
    if s.arch == "gpt-oss":
        yield "attn_output.bias", (s.hidden,), Q.F32
        yield "attn_sinks", (s.heads,), Q.F32


def _ffn(s: Shape, layer: int, wide: Q) -> Iterator[Spec]:
    def gated(suffix: str, width: int, *stack: int) -> Iterator[Spec]:
        yield f"ffn_gate{suffix}", (*stack, width, s.hidden), Q.Q4_K
        yield f"ffn_up{suffix}", (*stack, width, s.hidden), Q.Q4_K
        yield f"ffn_down{suffix}", (*stack, s.hidden, width), wide

    norms = ["post_attention_norm" if s.arch.startswith(("qwen35", "gpt-oss")) else "ffn_norm"]
    norms += ["post_attention_norm", "post_ffw_norm"] * s.arch.startswith("gemma")
    yield from ((name, (s.hidden,), Q.F32) for name in norms)
    if not s.experts or (s.arch == "deepseek2" and layer == 0):
        yield from gated("", s.ffn)
        return
    yield "ffn_gate_inp", (s.experts, s.hidden), Q.F32
    yield from gated("_exps", s.expert_ffn, s.experts)
    if s.arch == "gpt-oss":
        yield "ffn_gate_inp.bias", (s.experts,), Q.F32
        for name, size in (("gate", s.expert_ffn), ("up", s.expert_ffn), ("down", s.hidden)):
            yield f"ffn_{name}_exps.bias", (s.experts, size), Q.F32
    if s.arch == "deepseek2":
        yield "exp_probs_b.bias", (s.experts,), Q.F32
    if s.arch == "qwen35moe":
        yield "ffn_gate_inp_shexp", (s.hidden,), Q.F32
    if s.arch in ("deepseek2", "qwen35moe"):
        yield from gated("_shexp", s.expert_ffn)


def projector_metadata(p: Projector) -> dict[str, Any]:
    merge = "spatial_merge_size" if p.kind == "qwen3vl_merger" else "projector.scale_factor"
    own = {
        "block_count": p.blocks, "embedding_length": p.width, "feed_forward_length": p.ffn,
        "attention.head_count": p.heads, "attention.layer_norm_epsilon": 1e-6,
        "patch_size": p.patch, "image_size": p.side * p.patch, "projection_dim": p.output,
        "image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28], merge: p.merge,
    }  # fmt: skip
    if p.kind == "qwen3vl_merger":
        own["is_deepstack_layers"] = [i in p.deepstack for i in range(p.blocks)]
    whole = {"has_vision_encoder": True, "projector_type": p.kind, "use_gelu": True}
    whole |= {f"vision.{key}": value for key, value in own.items()}
    return {f"clip.{key}": value for key, value in whole.items()}


def biased(name: str, shape: tuple[int, ...], kind: Q = Q.F32) -> list[Spec]:
    """A matrix or a norm. As converters do, a width that the type does not divide gets F16."""
    kind = Q.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
    return [(f"{name}.weight", shape, kind), (f"{name}.bias", shape[:1], Q.F32)]


def projector_tensors(p: Projector, kind: Q = Q.F16) -> list[Spec]:
    width, joined, is_qwen = p.width, p.width * p.merge**2, p.kind == "qwen3vl_merger"
    kernel = width, 3, p.patch, p.patch
    specs = [*biased("v.patch_embd", kernel), *biased("v.post_ln", (width,))]
    specs.append(("v.position_embd.weight", (p.side**2, width), Q.F32))
    matrices = {"attn_out": (width, width), "ffn_up": (p.ffn, width), "ffn_down": (width, p.ffn)}
    for part in ["qkv"] if is_qwen else "qkv":
        matrices[f"attn_{part}"] = len(part) * width, width
    for i in range(p.blocks):
        specs += biased(f"v.blk.{i}.ln1", (width,)) + biased(f"v.blk.{i}.ln2", (width,))
        for name, shape in matrices.items():
            specs += biased(f"v.blk.{i}.{name}", shape, kind)
    if p.kind == "gemma3":
        specs.append(("mm.soft_emb_norm.weight", (width,), Q.F32))
        return [*specs, ("mm.input_projection.weight", (width, p.output), Q.F16)]
    if not is_qwen:
        return [*specs, ("mm.model.fc.weight", (p.output, joined), kind)]
    mergers = [(f"v.deepstack.{i}.fc1", f"v.deepstack.{i}.fc2") for i in p.deepstack]
    for up, down in [("mm.0", "mm.2"), *mergers]:
        specs += biased(up, (joined, joined), kind) + biased(down, (p.output, joined), kind)
    for i in p.deepstack:
        specs += biased(f"v.deepstack.{i}.norm", (joined,))
    return [*specs, ("v.patch_embd.weight.1", kernel, Q.F32)]


def random_stack_tensor(spec: Spec, rng: np.random.Generator) -> Any:
    """Of a projector or an encoder, whose only vectors are gains and biases."""
    name, shape, kind = spec
    if len(shape) > 1:
        return random_rows(shape, kind, math.prod(shape[1:]) ** -0.5, rng)
    centre = 0 if name.endswith(".bias") else 1
    return rng.uniform(centre - 0.3, centre + 0.3, shape).astype(np.float32).view(np.uint8)


def random_rows(shape: tuple[int, ...], kind: Q, std: float, rng: np.random.Generator) -> Any:
    """The bytes of weights with zero mean and about this deviation, in rows."""
    weights = gguf.GGML_QUANT_SIZES[kind][0]
    if kind == Q.F32:
        return rng.normal(0, std, shape).astype(np.float32).view(np.uint8)
    count = math.prod(shape) // weights
    pool = _pool(kind, std, 1 << min(count.bit_length(), 20))
    return pool.take(rng.integers(0, len(pool), count), axis=0).reshape(*shape[:-1], -1)


@cache
def _pool(kind: Q, std: float, count: int) -> Any:
    """Random valid blocks. Their scales have random signs, which centres any format on zero."""
    rng = np.random.default_rng(0)
    if kind in (Q.F16, Q.BF16, Q.MXFP4):
        weights = gguf.GGML_QUANT_SIZES[kind][0]
        values = rng.normal(0, std, (count, weights)).astype(np.float32)
        return gguf.quants.quantize(values, kind).view(np.uint8)
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scales = rng.choice([-1, 1], (count, 1)) * rng.uniform(0.5, 1.5, (count, 1))

    def set_scales(size: float) -> None:
        for at, factor in zip(SCALE_OFFSETS.get(kind, (0,)), (1, 7.5), strict=False):
            blocks[:, at : at + 2] = (scales * size * factor).astype(np.float16).view(np.uint8)

    set_scales(1.0)
    set_scales(std / gguf.quants.dequantize(blocks[:4096], kind).std())
    return blocks


def random_tensor(spec: Spec, rng: np.random.Generator) -> Any:
    name, shape, kind = spec
    if "norm" in name or "scale" in name or name.endswith("ssm_a"):
        low, high = (-0.3, -0.01) if name.endswith("ssm_a") else (0.7, 1.3)
        return rng.uniform(low, high, shape).astype(np.float32).view(np.uint8)
    std = 0.02 if name.endswith(".bias") else shape[-1] ** -0.5
    return random_rows(shape, kind, std, rng)


def write_gguf(
    path: str | PathLike[str],
    arch: str,
    values: dict[str, Any],
    specs: list[Spec],
    data: Callable[[Spec], Any],
) -> None:
    """Write one tensor at a time, so that memory never holds the model."""
    writer = gguf.GGUFWriter(path, arch)
    for key, value in values.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, shape, kind in specs:
        raw = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, raw, np.dtype(np.uint8), math.prod(raw), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for spec in specs:
        writer.write_tensor_data(data(spec))
    writer.close()


def write(name: str, path: str, only: Q | None = None, mtp: bool = False) -> None:
    shape, rng = replace(SHAPES[name], mtp=mtp), np.random.default_rng(0)

    def data(spec: Spec) -> Any:
        # Large embeddings keep tokens distinct through the layers, so routing varies by token.
        if spec[0] == "token_embd.weight" and not shape.tied:
            return random_rows(spec[1], spec[2], 4.0, rng)
        return random_tensor(spec, rng)

    values = {"general.name": f"synthetic-{name}"} | metadata(shape)
    write_gguf(path, shape.arch, values, list(tensors(shape, only)), data)


def write_projector(name: str, path: str | PathLike[str], only: Q | None = None) -> None:
    shape, rng = PROJECTORS[name], np.random.default_rng(0)
    specs = projector_tensors(shape, Q.F16 if only is None else only)
    write_gguf(
        path, "clip", projector_metadata(shape), specs, partial(random_stack_tensor, rng=rng)
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[*SHAPES, *PROJECTORS])
    parser.add_argument("path")
    parser.add_argument("--type", type=lambda name: Q[name], help="one type for all matrices")
    parser.add_argument("--mtp", action="store_true", help="add an MTP block")
    args = parser.parse_args()
    if args.shape in PROJECTORS:
        write_projector(args.shape, args.path, args.type)
    else:
        write(args.shape, args.path, args.type, args.mtp)
