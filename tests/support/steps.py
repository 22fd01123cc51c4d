"""Runs shards in process, without an engine."""

from itertools import pairwise

import numpy as np

from shardline.kernels.batch import Limits
from shardline.model.checkpoint import Checkpoint
from shardline.model.families import read_config
from shardline.model.shard import Shard
from tests.support.batches import Sequences, outputs


class Pipeline:
    """A model on back ends from `make(limits, hidden)`, in stages cut before the given layers."""

    def __init__(self, path, make, *, cuts=(), rope=None, step_tokens=128, context=512, scored=64):
        checkpoint = Checkpoint.open(path)
        self.config = config = read_config(checkpoint, rope)
        self.limits = Limits(step_tokens, min(step_tokens, scored), context // 16 + 8, 8, context)
        ranges = [range(*ends) for ends in pairwise((0, *cuts, len(config.layers)))]
        self._shards = [
            Shard(
                checkpoint, config, layers, i == 0, i == len(cuts), make(self.limits, config.hidden)
            )
            for i, layers in enumerate(ranges)
        ]

    def step(self, batch):
        hidden = None
        for shard in self._shards:
            frame = shard.backend.upload(batch)
            if hidden is not None:
                shard.backend.write(frame, hidden)
            shard.run(frame)
            hidden = shard.backend.read(frame)()
        self.hidden = hidden  # the residual stream after the last layer
        return shard.results(frame).outputs()

    def logprobs(self, tokens, chunks):
        """Feed one sequence in chunks of these sizes. Returns the positions that were scored, up
        to `limits.outputs` from the end of each chunk, and their log-probabilities."""
        sequences, positions, rows = Sequences(self.limits), [], []
        for start, size in zip(np.cumsum([0, *chunks]), chunks, strict=False):
            scored = np.arange(size)[-self.limits.outputs :]
            batch = sequences.batch(
                {0: size},
                tokens=np.int32(tokens[start : start + size]),
                outputs=outputs(scored, num_logprobs=self.config.vocab),
            )
            positions += list(start + scored)
            rows += [
                r.top_logprobs[r.top_tokens.argsort()] for r in self.step(batch).logprobs.values()
            ]
        assert len(rows) == len(positions)
        return positions, np.array(rows)


def logprobs(make, limits, checkpoint, chunks):
    """For each chunk of one sequence's tokens, the model's [rows, vocabulary] log-probabilities."""
    config = read_config(checkpoint)
    backend, sequences = make(limits, config.hidden), Sequences(limits)
    shard = Shard(checkpoint, config, range(len(config.layers)), True, True, backend)
    for tokens in map(np.int32, chunks):
        asked = outputs(range(len(tokens)), num_logprobs=config.vocab)
        frame = backend.upload(sequences.batch({0: len(tokens)}, tokens=tokens, outputs=asked))
        shard.run(frame)
        reports = shard.results(frame).outputs().logprobs.values()
        yield np.array([report.top_logprobs[np.argsort(report.top_tokens)] for report in reports])


def divergence(expected, got):
    """KL(expected || got) of each row of log-probabilities, in nats."""
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.float64([expected, got]))
    return np.sum(np.exp(p) * (p - q), -1)
