"""Finds and checks the weights that draft tokens for a model: an MTP block, or a smaller model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import gguf

from shardline.kernels.batch import Limits
from shardline.kernels.weight import Weight
from shardline.model.checkpoint import Checkpoint
from shardline.model.config import AttentionConfig, LatentConfig, LayerConfig, ModelConfig
from shardline.model.errors import ModelError
from shardline.model.families import read_config
from shardline.model.header import TensorInfo
from shardline.model.host import HEAD, TABLE
from shardline.model.tensors import LayerWeights, layer_weights

MOST_DRAFTING = 16  # sequences in a step; more leave a device nothing to spare
CATCH_UP_ROWS = 512  # of a draft model, in one step
_MOST_EXTRA_TOKENS = 128


@dataclass(frozen=True)
class DrafterSource:
    """What a stage needs to find the same drafter."""

    path: Path | None = None  # None is the model's own block
    fingerprint: str = ""

    def open(self, checkpoint: Checkpoint, config: ModelConfig) -> "Drafter":
        file = Checkpoint.open(self.path) if self.path else checkpoint
        if self.path and file.fingerprint != self.fingerprint:
            raise ModelError.not_original(self.path)
        return _read(self, file, config)


@dataclass(frozen=True, eq=False)
class Drafter:
    source: DrafterSource
    # A block is layer 0 of these. A model has only the tokens that both vocabularies have.
    checkpoint: Checkpoint
    config: ModelConfig
    is_block: bool

    def limits(self, model: Limits) -> Limits:
        """Of its own back end. A block has one row for each sequence, and the model's caches."""
        outputs = min(MOST_DRAFTING, model.outputs)
        own = replace(model, outputs=outputs, snapshot_pages=0, host_pages=0)
        own = replace(own, picture_parts=0, whole_pictures=False)
        if self.is_block:
            return replace(own, step_tokens=outputs, pages=0)
        rows, context = min(CATCH_UP_ROWS, model.step_tokens), self.config.context
        return replace(own, step_tokens=rows, context=min(context, model.context), kv_type="f16")

    def block_weights(self) -> LayerWeights:
        """Those of an ordinary layer, and those of `nextn` without that prefix."""
        file, hidden = self.checkpoint, self.config.hidden
        found = layer_weights(file, self.config, 0)

        def add(to: dict[str, Weight], name: str, *shape: int, optional: bool = False) -> None:
            full = f"blk.0.nextn.{name}.weight"
            if full in file.tensors or not optional:
                to[name] = file.weight(full, *shape)

        add(found.matrices, "eh_proj", hidden, 2 * hidden)
        for name in ("enorm", "hnorm", "shared_head_norm"):
            add(found.vectors, name, hidden, optional=name == "shared_head_norm")
        for name in ("embed_tokens", "shared_head_head"):
            add(found.matrices, name, self.config.vocab, hidden, optional=True)
        return found


def has_block(checkpoint: Checkpoint, config: ModelConfig) -> bool:
    return f"blk.{len(config.layers)}.nextn.eh_proj.weight" in checkpoint.tensors


def open_drafter(checkpoint: Checkpoint, config: ModelConfig, path: Path | None = None) -> Drafter:
    """The file at `path`, or else the model's own block. Raises ModelError unless it fits."""
    if path is None:
        return _read(DrafterSource(), checkpoint, config)
    file = Checkpoint.open(path)
    drafter = _read(DrafterSource(path, file.fingerprint), file, config)
    if not drafter.is_block or "tokenizer.ggml.tokens" in file.metadata:
        _check_vocabulary(checkpoint, file)
    return drafter


def _read(source: DrafterSource, file: Checkpoint, config: ModelConfig) -> Drafter:
    if source.path and any(name.startswith("blk.0.") for name in file.tensors):
        own = read_config(file)
        vocab = min(own.vocab, config.vocab)

        def cut(name: str, info: TensorInfo) -> tuple[str, TensorInfo]:
            if name not in (TABLE, HEAD):
                return name, info
            data = info.data[: info.data.size // own.vocab * vocab]
            return name, replace(info, shape=(vocab, own.hidden), data=data)

        return Drafter(source, _edited(file, cut), replace(own, vocab=vocab), is_block=False)

    prefix = f"blk.{len(config.layers)}."
    if not has_block(file, config):
        raise file.error(f"it is neither a whole model nor this model's MTP block, {prefix}nextn")

    def renumber(name: str, info: TensorInfo) -> tuple[str, TensorInfo] | None:
        of_model = name.startswith("blk.") and not name.startswith(prefix)
        return None if of_model else (name.replace(prefix, "blk.0."), info)

    layer = next(filter(_is_ordinary, reversed(config.layers)), None)
    if layer is None:
        raise file.error(f"an MTP block is not supported for {config.architecture}")
    drafter = Drafter(source, _edited(file, renumber), replace(config, layers=(layer,)), True)
    try:
        known = {weight.name for weight in drafter.block_weights().all()}
        for name in sorted(drafter.checkpoint.tensors.keys() - known):
            if name.startswith("blk."):
                raise file.error(f"tensor {name} is no part of an MTP block as we run it")
    except ModelError as error:
        raise ModelError(str(error).replace("tensor blk.0.", f"tensor {prefix}")) from None
    return drafter


def _is_ordinary(layer: LayerConfig) -> bool:
    """Whether it attends to all tokens, through pages of its own, and has a feed-forward."""
    mixer = layer.mixer
    whole = isinstance(mixer, AttentionConfig) and not (mixer.window or mixer.borrows)
    return (whole or isinstance(mixer, LatentConfig)) and bool(layer.ffn) and not layer.input_width


def _edited(
    file: Checkpoint, edit: Callable[[str, TensorInfo], tuple[str, TensorInfo] | None]
) -> Checkpoint:
    headers = (
        replace(
            header, tensors=dict(filter(None, (edit(*item) for item in header.tensors.items())))
        )
        for header in file.headers
    )
    return replace(file, headers=tuple(headers))


def _check_vocabulary(model: Checkpoint, draft: Checkpoint) -> None:
    ours, theirs = _texts(model), _texts(draft)
    for token, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other and one is not None and other is not None:
            raise draft.error(
                f"it cannot draft for this model: token {token} is {other!r:.40} in it, "
                f"and {one!r:.40} in the model"
            )
    extra = ours[len(theirs) :] + theirs[len(ours) :]
    if sum(text is not None for text in extra) > _MOST_EXTRA_TOKENS:
        raise draft.error(
            f"it cannot draft for this model: it has {len(theirs):,} tokens, "
            f"and the model has {len(ours):,}"
        )


def _texts(file: Checkpoint) -> list[str | None]:
    """None stands for padding."""
    texts: list[str | None] = [*file.strings("tokenizer.ggml.tokens")]
    if "tokenizer.ggml.token_type" in file.metadata:
        kinds = file.array("tokenizer.ggml.token_type")[: len(texts)]
        for token in (kinds == gguf.TokenType.UNUSED).nonzero()[0]:
            texts[token] = None
    return [None if text == f"[PAD{token}]" else text for token, text in enumerate(texts)]
