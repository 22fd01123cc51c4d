"""A range of layers on one back end: the part of the model that a stage runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline.kernels.backend import Backend, Forward, Frame, Norm
from shardline.kernels.batch import Batch, Floats, Outputs
from shardline.kernels.formats import native
from shardline.model.checkpoint import Checkpoint
from shardline.model.common import Common
from shardline.model.config import ModelConfig
from shardline.model.drafter import Drafter
from shardline.model.host import HEAD, NO_SHARE, TABLE, HostShare
from shardline.model.layer import Layer
from shardline.model.loader import Loader, weightless_norm
from shardline.model.mtp import Block, Ends
from shardline.model.tensors import layer_weights, shared_weights


@dataclass(frozen=True)
class Pending:
    """The last stage's results. Calling either waits for the device."""

    outputs: Callable[[], Outputs]
    embeddings: Callable[[], Floats] | None  # [rows, hidden], if the batch asked


class Shard:
    """One step is `backend.upload`; then `backend.write` or a receive into `frame.hidden`, unless
    this is the first stage; then `run`; then `results` on the last stage, or else `backend.read`
    or a send from `frame.hidden`.

    `progress` is told the bytes loaded so far and their total, and again as kernels compile.
    Only the last stage has a `drafter`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        layers: Sequence[int],
        first: bool,
        last: bool,
        backend: Backend,
        progress: Callable[[int, int], None] = lambda loaded, total: None,
        host: HostShare = NO_SHARE,
        drafter: Drafter | None = None,
    ) -> None:
        self.backend = backend
        shared = shared_weights(checkpoint, config)
        weights = {i: layer_weights(checkpoint, config, i) for i in layers}
        looks_up = first or any(layer.input_width for layer in config.layers)
        tied = looks_up and last and shared.output is shared.table
        ends = [shared.table] * looks_up + [shared.output] * (last and not tied)
        ends_bytes = sum(weight.data.size for weight in ends)
        total = ends_bytes + sum(w.data.size for layer in weights.values() for w in layer.all())
        loaded = 0

        def advance(size: int) -> None:
            nonlocal loaded
            loaded += size
            progress(loaded, total)

        common = Common.load(backend, config, shared)
        self._layers = {}
        for i in layers:
            homes = host.matrices, i < host.cached_layers
            load = Loader(backend, weights[i], config.epsilon, advance, *homes)
            self._layers[i] = Layer(load, config.layers[i], common)
        gain, self._config = shared.output_norm.floats().ravel(), config
        self._norm = self._head_norm = Norm(backend.vector(gain), config.epsilon)
        if config.logit_scale != 1:
            self._head_norm = Norm(backend.vector(gain * config.logit_scale), config.epsilon)
        self._head = backend.matrix(native(shared.output), HEAD in host.matrices) if last else None
        common.table = self._head if tied else None
        if looks_up and not tied:
            common.table = backend.matrix(native(shared.table), first and TABLE in host.matrices)
        self._table, self._table_norm = common.table if first else None, None
        if config.normed_embeddings:
            self._table_norm = weightless_norm(backend, config.hidden, config.epsilon)
        advance(ends_bytes)
        self._block: Block | None = None
        self._drafting: tuple[Backend, Forward] | None = None
        if drafter:
            sibling = backend.sibling(drafter.limits(backend.limits), drafter.config.hidden)
            if drafter.is_block:
                own = Ends(
                    shared.table if common.table is None else common.table, self._norm, self._head
                )
                self._block = Block(drafter, backend, sibling, common, own, lambda _: advance(0))
                self._drafting = sibling, sibling.prepare(self._block.draft, lambda: advance(0))
            else:
                whole = drafter.checkpoint, drafter.config, range(len(drafter.config.layers))
                self._drafting = (
                    sibling,
                    Shard(*whole, True, True, sibling, lambda *_: advance(0)).run,
                )
        self.run: Forward = backend.prepare(self._forward, lambda: advance(0))

    @property
    def drafts_in_own_pages(self) -> bool:
        """If so, a step's moves must be made before its drafts."""
        return self._block is not None

    @property
    def forwards(self) -> list[Forward]:
        """All that `prepare` has returned: the model's, and then the drafter's."""
        return [self.run, self._drafting[1]] if self._drafting else [self.run]

    def draft(self, batch: Batch) -> Callable[[], Outputs]:
        """A whole step of the drafter."""
        assert self._drafting
        backend, run = self._drafting
        frame = backend.upload(batch)
        run(frame)
        return backend.outputs(frame)

    def results(self, frame: Frame) -> Pending:
        embeddings = self.backend.read(frame, self._norm) if frame.batch.embeddings else None
        return Pending(self.backend.outputs(frame), embeddings)

    def _forward(self, frame: Frame) -> None:
        ops, parts = self.backend, self.backend.limits.picture_parts
        if self._table is not None:
            self._embed(frame)
            if parts:
                ops.add_features(frame, 0)
        final = None if self._block else len(self._config.layers) - 1
        for index, layer in self._layers.items():
            layer(frame, index == final)
            if index + 1 < parts:
                ops.add_features(frame, index + 1)
        if self._block:
            self._block.enter(frame)
        if self._head is not None and len(frame.batch.outputs):
            (logits,) = ops.linear(ops.norm_outputs(frame, self._head_norm), [self._head])
            if self._config.logit_cap:
                ops.soft_cap(logits, self._config.logit_cap)
            ops.sample(frame, logits)
            ops.release()

    def _embed(self, frame: Frame) -> None:
        self.backend.look_up(frame, self._table)
        if self._table_norm:
            self.backend.add_normed(frame, [(frame.hidden, self._table_norm)], None, 0.0)
        elif self._config.embedding_scale != 1:
            self.backend.add_normed(frame, [], None, self._config.embedding_scale)
