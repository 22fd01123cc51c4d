"""The conformance set on each CPU build. tests/conformance checks it through a server."""

import numpy as np

from shardline.kernels.batch import Limits
from shardline.model.checkpoint import Checkpoint
from shardline.model.families import read_config
from shardline.model.rope import RopeOverride
from shardline.model.shard import Shard
from tests.kernels.harness import Sequences, outputs

LIMITS = Limits(step_tokens=96, outputs=96, pages=6, slots=1, context=96)


def logprobs(make, limits, checkpoint, chunks):
    """For each chunk of one sequence's tokens, the model's [rows, vocabulary] log-probabilities."""
    config = read_config(checkpoint, RopeOverride())
    backend, sequences = make(limits, config.hidden), Sequences(limits)
    shard = Shard(checkpoint, config, range(len(config.layers)), True, True, backend)
    for tokens in map(np.int32, chunks):
        asked = outputs(range(len(tokens)), num_logprobs=config.vocab)
        frame = backend.upload(sequences.batch({0: len(tokens)}, tokens=tokens, outputs=asked))
        shard.run(frame)
        reports = shard.results(frame).outputs().logprobs.values()
        yield np.array([report.top_logprobs[np.argsort(report.top_tokens)] for report in reports])


def divergences(expected, got):
    """Each row's KL, in nats."""
    p, q = (x - np.logaddexp.reduce(x, axis=1, dtype=float, keepdims=True) for x in (expected, got))
    return np.sum(np.exp(p) * (p - q), axis=1)


def test_every_file_agrees(cpu, shared):
    paths = sorted((shared / "conformance" / "models").glob("*.npz"))
    assert paths
    for path in paths:
        data, checkpoint = np.load(path), Checkpoint.open(path.with_suffix(".gguf"))
        chunks = np.split(data["tokens"], [70, 71, 72, 73])
        got = np.concatenate([*logprobs(cpu().make, LIMITS, checkpoint, chunks)])
        expected = data["logprobs_exact" if "logprobs_exact" in data else "logprobs"]
        limit = 1e-4 if path.stem.endswith("f16") else 0.02
        assert divergences(expected, got).mean() <= limit, path.stem
