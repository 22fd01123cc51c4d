"""What a projector's file or an encoder's file holds. No back end is needed to read it."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from gguf import PoolingType

from shardline.kernels.stacks import MOST_HEAD_SIZE, MULTIPLE
from shardline.model.checkpoint import Checkpoint
from shardline.model.keys import Keys

ENCODER = "bert"  # the architecture of BERT, RoBERTa and XLM-RoBERTa files alike
POOLER, CLASSIFIER = "cls", "cls.output"


class TowerKind(StrEnum):
    """By `clip.projector_type`."""

    QWEN3VL = "qwen3vl_merger"
    GEMMA3 = "gemma3"
    IDEFICS3 = "idefics3"


@dataclass(frozen=True)
class StackConfig:
    blocks: int
    width: int
    heads: int
    ffn: int
    epsilon: float


@dataclass(frozen=True)
class TowerConfig:
    kind: TowerKind
    stack: StackConfig
    patch: int  # pixels on a side
    merge: int  # a row is made of so many patches on a side
    table_side: int  # of the square of learned positions, in patches
    mean: tuple[float, ...]
    std: tuple[float, ...]
    output_width: int  # the text model's
    deepstack: tuple[int, ...]  # the blocks after which a further feature is taken
    longest_side: int | None  # of a picture that is then cut into tiles, if the file says

    @property
    def image_size(self) -> int | None:
        """The side of every picture or tile, if the tower takes one size only."""
        return None if self.kind is TowerKind.QWEN3VL else self.table_side * self.patch

    @property
    def row_side(self) -> int:
        """A row covers a square of so many pixels."""
        return self.patch * self.merge

    @property
    def row_width(self) -> int:
        return self.output_width * (1 + len(self.deepstack))

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """How many rows a picture of its final size gives, down and across."""
        return height // self.row_side, width // self.row_side

    def rows(self, height: int, width: int) -> int:
        return math.prod(self.grid(height, width))


@dataclass(frozen=True)
class BertConfig:
    stack: StackConfig
    vocab: int
    context: int  # the most tokens of one input
    token_types: int  # 0 if the file has no table of them
    pooling: PoolingType | None  # if the file names one
    labels: int  # scores for each input; 0 without a whole head
    missing_head: str | None  # the tensor that reranking would need


def is_encoder(file: Checkpoint) -> bool:
    return file.metadata.get("general.architecture") == ENCODER


def read_tower_config(file: Checkpoint) -> TowerConfig:
    kind, keys = _tower_kind(file), Keys(file, "clip.vision")
    # Older files have the two matrices of the feed-forward exchanged, and some a wrong length.
    width, up = keys.size("embedding_length"), _shape(file, "v.blk.0.ffn_up.weight")
    stack = _stack(keys, up[1] if up[0] == width else up[0])
    patch = keys.size("patch_size", most=64)
    if kind is TowerKind.QWEN3VL:
        merge = keys.size("spatial_merge_size", 2, most=8)
        side = math.isqrt(_shape(file, "v.position_embd.weight")[0])
        output_width = _shape(file, "mm.2.weight")[0]
    else:
        is_gemma = kind is TowerKind.GEMMA3
        merge = keys.size("projector.scale_factor", 4 if is_gemma else None, most=8)
        side = keys.size("image_size", most=4096, multiple=patch * merge) // patch
        last = "mm.input_projection.weight" if is_gemma else "mm.model.fc.weight"
        output_width = _shape(file, last)[is_gemma]
    mean, std = _colours(keys, "image_mean"), _colours(keys, "image_std")
    if min(std) <= 0:
        raise file.error(f"{keys.full('image_std')} should be above zero")
    featured = {name.split(".")[2] for name in file.tensors if name.startswith("v.deepstack.")}
    if keys.is_list("is_deepstack_layers"):
        featured |= set(map(str, np.flatnonzero(file.array(keys.full("is_deepstack_layers")))))
    deepstack = tuple(i for i in range(stack.blocks) if str(i) in featured)
    longest = keys.size("preproc_image_size") if keys.has("preproc_image_size") else None
    return TowerConfig(kind, stack, patch, merge, side, mean, std, output_width, deepstack, longest)


def read_bert_config(file: Checkpoint) -> BertConfig:
    keys = Keys(file, ENCODER)
    if keys.flag("attention.causal", False):
        raise file.error(f"{keys.full('attention.causal')} is set, but an encoder has no mask")
    stack = _stack(keys, keys.size("feed_forward_length"))
    positions = _shape(file, "position_embd.weight")[0]
    types = _shape(file, "token_types.weight")[0] if "token_types.weight" in file.tensors else 0
    pooling = keys.size("pooling_type", least=0, most=4) if keys.has("pooling_type") else None
    head = (f"{name}.weight" for name in (CLASSIFIER, POOLER))
    missing = next((name for name in head if name not in file.tensors), None)
    return BertConfig(
        stack,
        vocab=_shape(file, "token_embd.weight")[0],
        context=min(keys.size("context_length"), positions),
        token_types=types,
        pooling=None if pooling is None else PoolingType(pooling),
        labels=0 if missing else _shape(file, f"{CLASSIFIER}.weight")[0],
        missing_head=missing,
    )


def _tower_kind(file: Checkpoint) -> TowerKind:
    if (architecture := file.get("general.architecture", str)) != "clip":
        raise file.error(f"this is a model of architecture {architecture!r}, not a projector")
    if not file.get("clip.has_vision_encoder", bool, False):
        raise file.error("this projector has no vision tower")
    # A file that also hears has a type for each sense.
    own = "clip.vision.projector_type"
    name = file.get(own if own in file.metadata else "clip.projector_type", str)
    known = [kind.value for kind in TowerKind]
    if name not in known:
        raise file.error(f"projector type {name!r} is not supported; these are: {', '.join(known)}")
    return TowerKind(name)


def _stack(keys: Keys, ffn: int) -> StackConfig:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    if width % (heads * MULTIPLE) or width > heads * MOST_HEAD_SIZE:
        raise keys.file.error(
            f"its heads have a size of {width / heads:g}; "
            f"supported: multiples of {MULTIPLE} up to {MOST_HEAD_SIZE}"
        )
    if ffn % MULTIPLE:
        raise keys.file.error(
            f"its feed-forward has a length of {ffn:,}; supported: multiples of {MULTIPLE}"
        )
    blocks = keys.size("block_count", most=1024)
    return StackConfig(blocks, width, heads, ffn, keys.real("attention.layer_norm_epsilon"))


def _shape(file: Checkpoint, name: str) -> tuple[int, int]:
    """Rows and columns. A file keeps a matrix of one row as a vector."""
    if name not in file.tensors:
        raise file.error(f"tensor {name} is missing")
    *rows, columns = file.tensors[name].shape
    return math.prod(rows), columns


def _colours(keys: Keys, key: str) -> tuple[float, ...]:
    values = keys.file.array(keys.full(key))
    if len(values) != 3 or not np.isfinite(values).all():
        raise keys.file.error(f"{keys.full(key)} should list three numbers")
    return tuple(map(float, values))
