"""The conformance set on each CPU build. tests/conformance checks it through a server."""

import numpy as np

from shardline.kernels.batch import Limits
from shardline.model.checkpoint import Checkpoint
from tests.support.steps import divergence, logprobs

LIMITS = Limits(step_tokens=96, outputs=96, pages=6, slots=1, context=96)


def test_every_file_agrees(cpu, shared):
    paths = sorted((shared / "conformance" / "models").glob("*.npz"))
    assert paths
    for path in paths:
        data, checkpoint = np.load(path), Checkpoint.open(path.with_suffix(".gguf"))
        chunks = np.split(data["tokens"], [70, 71, 72, 73])
        got = np.concatenate([*logprobs(cpu().make, LIMITS, checkpoint, chunks)])
        expected = data["logprobs_exact" if "logprobs_exact" in data else "logprobs"]
        limit = 1e-4 if path.stem.endswith("f16") else 0.02
        assert divergence(expected, got).mean() <= limit, path.stem
