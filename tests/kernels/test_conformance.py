"""The conformance set on each CPU build. tests/conformance checks it through a server."""

import numpy as np

from shardline.kernels.batch import Limits
from shardline.model.checkpoint import Checkpoint
from shardline.model.families import read_config
from shardline.model.rope import RopeOverride
from shardline.model.shard import Shard
from tests.kernels.harness import Sequences, outputs

LIMITS = Limits(step_tokens=96, outputs=96, pages=6, slots=1, context=96)


def divergence(make, path):
    """The mean KL from the file's expected log-probabilities, over prefill and decode."""
    data, checkpoint = np.load(path), Checkpoint.open(path.with_suffix(".gguf"))
    expected = data["logprobs_exact" if "logprobs_exact" in data else "logprobs"].astype(float)
    expected -= np.logaddexp.reduce(expected, axis=1, keepdims=True)
    config = read_config(checkpoint, RopeOverride())
    backend = make(LIMITS, config.hidden)
    shard = Shard(checkpoint, config, range(len(config.layers)), True, True, backend)
    sequences, got = Sequences(LIMITS), []
    for tokens in np.split(np.int32(data["tokens"]), [70, 71, 72, 73]):
        asked = outputs(range(len(tokens)), num_logprobs=expected.shape[1])
        frame = backend.upload(sequences.batch({0: len(tokens)}, tokens=tokens, outputs=asked))
        shard.run(frame)
        reports = shard.results(frame).outputs().logprobs.values()
        got += [report.top_logprobs[np.argsort(report.top_tokens)] for report in reports]
    return np.sum(np.exp(expected) * (expected - got), axis=1).mean()


def test_every_file_agrees(cpu, shared):
    paths = sorted((shared / "conformance" / "models").glob("*.npz"))
    assert paths
    for path in paths:
        limit = 1e-4 if path.stem.endswith("f16") else 0.02
        assert divergence(cpu().make, path) <= limit, path.stem
