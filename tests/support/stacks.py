"""Tiny random projectors and encoders."""

from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType as Q

from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.bert import Bert
from shardline.model.encoder.config import read_bert_config, read_tower_config
from shardline.model.encoder.tower import Tower
from tests.support import synth_gguf
from tests.support.synth_gguf import Projector, biased

# Heads of 72, and widths that fill no tile, are as the real ones have them.
TOWERS = {
    "qwen3vl": Projector("qwen3vl_merger", 2, 144, 2, 304, 4, 5, 2, 40, (0, 1)),
    "qwen35": Projector("qwen3vl_merger", 1, 64, 2, 80, 4, 5, 2, 40),
    "gemma3": Projector("gemma3", 1, 72, 1, 104, 2, 12, 4, 100),
    "idefics3": Projector("idefics3", 2, 64, 1, 96, 4, 8, 4, 36),
}


def write_tower(path, name, kind=Q.F16, metadata=None, edit=None, **shape):
    """`metadata` and `edit` are as for `write_model`, and `shape` overrides `Projector` fields."""
    tiny = replace(TOWERS[name], **shape)
    values = synth_gguf.projector_metadata(tiny) | (metadata or {})
    return _write(path, "clip", values, synth_gguf.projector_tensors(tiny, kind), edit)


def write_bert(
    path, kind=Q.F16, metadata=None, edit=None, width=64, heads=2, blocks=2, types=2, labels=1
):
    ffn, vocab, context = 2 * width, 512, 320
    own = {"block_count": blocks, "context_length": context, "embedding_length": width}
    own |= {"feed_forward_length": ffn, "attention.head_count": heads, "attention.causal": False}
    own |= {"attention.layer_norm_epsilon": 1e-12, "pooling_type": 1}
    specs = [("token_embd.weight", (vocab, width), kind), *biased("token_embd_norm", (width,))]
    specs.append(("position_embd.weight", (context, width), Q.F32))
    specs += [("token_types.weight", (types, width), Q.F32)] * (types > 0)
    matrices = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
    for i in range(blocks):
        for name, size in (matrices | {"ffn_up": (ffn, width), "ffn_down": (width, ffn)}).items():
            specs += biased(f"blk.{i}.{name}", size, kind)
        for name in ("attn_output_norm", "layer_output_norm"):
            specs += biased(f"blk.{i}.{name}", (width,))
    if labels:
        specs += biased("cls", (width, width), kind) + biased("cls.output", (labels, width), Q.F16)
    values = {f"bert.{key}": value for key, value in own.items()} | synth_gguf.vocabulary(vocab)
    return _write(path, "bert", values | (metadata or {}), specs, edit)


def open_tower(path, make, most=64):
    file = Checkpoint.open(path)
    return Tower(file, read_tower_config(file), make, most)


def open_bert(path, make, most=512):
    file = Checkpoint.open(path)
    return Bert(file, read_bert_config(file), make, most)


def scaled(factors):
    """An `edit` that multiplies F32 tensors."""

    def edit(tensors):
        for name, factor in factors.items():
            tensors[name][2].view(np.float32)[:] *= factor

    return edit


def _write(path, architecture, values, specs, edit):
    rng = np.random.default_rng(0)
    tensors = {spec[0]: (*spec[1:], synth_gguf.random_stack_tensor(spec, rng)) for spec in specs}
    if edit:
        edit(tensors)
    synth_gguf.write_gguf(
        path,
        architecture,
        {key: value for key, value in values.items() if value is not None},
        [(name, *rest) for name, (*rest, _) in tensors.items()],
        lambda spec: tensors[spec[0]][2],
    )
    return path
