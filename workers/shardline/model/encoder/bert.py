"""An encoder of the BERT family: from whole inputs to states, pooled vectors or scores."""

from collections.abc import Callable, Sequence

import numpy as np
from gguf import PoolingType

from shardline.kernels.batch import Floats, Ints
from shardline.kernels.stacks import Curve, Job, MakeStack, StackLimits
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.block import Block, Layout
from shardline.model.encoder.config import CLASSIFIER, POOLER, BertConfig
from shardline.model.encoder.loader import Progress, StackLoader


class Bert:
    """`most_tokens` bounds the inputs of one `run` together."""

    def __init__(
        self,
        file: Checkpoint,
        config: BertConfig,
        make: MakeStack,
        most_tokens: int,
        progress: Progress = lambda loaded, total: None,
    ) -> None:
        self.config, self._most_tokens = config, most_tokens
        stack, width = config.stack, config.stack.width
        sizes = width, max(3 * width, stack.ffn, config.labels), width + config.labels
        self.backend = make(StackLimits(most_tokens, most_tokens, *sizes))
        load = StackLoader(file, self.backend, stack.epsilon, progress)
        positions = file.tensors["position_embd.weight"].shape[0]
        tables = {"token_embd": config.vocab, "position_embd": positions}
        tables |= {"token_types": config.token_types} if config.token_types else {}
        self._tables = [load.table(name, rows, width) for name, rows in tables.items()]
        self._first_norm = load.norm("token_embd_norm", width)
        self._blocks = [Block(load, stack, f"blk.{i}", _layout(i)) for i in range(stack.blocks)]
        if config.labels:
            self._pooler = load.linear(width, width, POOLER)
            self._classifier = load.linear(config.labels, width, CLASSIFIER)
        load.finish("blk.")
        self._run = self.backend.prepare(self._forward)

    def run(
        self, tokens: Ints, types: Ints, lengths: Ints, poolings: Sequence[int]
    ) -> Callable[[], list[Floats]]:
        """Inputs follow each other, and each has a `PoolingType`. A type past the model's last
        counts as that one.

        The result waits for the device, on any thread. It gives each input's states
        [tokens, width], its vector [1, width], which is not normalized, or its scores [1, labels].
        """
        config, kinds = self.config, np.asarray(poolings)
        self._check(tokens, lengths, kinds)
        starts = np.cumsum(lengths) - lengths
        positions = np.arange(len(tokens)) - np.repeat(starts, lengths)
        every = tokens, positions, np.clip(types, 0, config.token_types - 1)
        ids = np.array(every[: len(self._tables)], np.int32)
        # The rows that begin an output: all of an input's, its last, or its first.
        kind, length = np.repeat(kinds, lengths), np.repeat(lengths, lengths)
        first = np.where(kind == PoolingType.LAST, length - 1, 0)
        (rows,) = np.nonzero((kind == PoolingType.NONE) | (positions == first))
        spans = np.stack([rows, np.where(kind == PoolingType.MEAN, length, 1)[rows]], 1)
        shares = np.ones(ids.shape, np.float32)
        for _ in self._run(Job(lengths, ids, shares, spans.astype(np.int32))):
            pass
        read, width = self.backend.read(), config.stack.width
        cuts = np.searchsorted(rows, starts[1:])
        return lambda: [
            own[:, width:] if pooling == PoolingType.RANK else own[:, :width]
            for own, pooling in zip(np.split(read(), cuts), kinds.tolist(), strict=True)
        ]

    def _check(self, tokens: Ints, lengths: Ints, kinds: Ints) -> None:
        """The kernels trust what they are given."""
        config = self.config
        if not 0 < len(tokens) == lengths.sum() <= self._most_tokens:
            raise ValueError(f"{len(tokens)} tokens; the encoder takes 1 to {self._most_tokens}")
        if lengths.min() < 1 or lengths.max() > config.context:
            raise ValueError(f"an input is empty, or has more than {config.context} tokens")
        if tokens.min() < 0 or tokens.max() >= config.vocab:
            raise ValueError(f"a token is not among the model's {config.vocab}")
        if config.missing_head and PoolingType.RANK in kinds:
            raise ValueError(f"the model cannot rank: tensor {config.missing_head} is missing")

    def _forward(self) -> None:
        ops = self.backend
        ops.look_up(self._tables)
        x = ops.norm(self._first_norm, keep=True)
        for block in self._blocks:
            x = block(ops, x)
        ops.emit_means()
        if self.config.labels:
            pooled = ops.linear(ops.means(None), self._pooler, Curve.TANH)
            ops.emit(pooled, self._classifier, self.config.stack.width)


def _layout(block: int) -> Layout:
    norms = f"blk.{block}.attn_output_norm", f"blk.{block}.layer_output_norm"
    return Layout("attn_output", norms, (True, True), Curve.GELU_ERF)
