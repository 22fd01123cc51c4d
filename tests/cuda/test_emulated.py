"""Whole models on the CUDA kernels, run by the emulator, against the reference."""

from functools import partial

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.reference.backend import ReferenceBackend
from tests.cuda.emulator import EmulatedDevice, require_emulator
from tests.support.models import write_model
from tests.support.steps import Pipeline, divergence


@pytest.mark.parametrize(
    ("architecture", "kind", "layers"),
    [("qwen2", None, 1), ("deepseek2", Q.Q8_0, 2), ("qwen35moe", Q.Q8_0, 4)],
)
def test_prefill_and_decode_agree_with_the_reference(architecture, kind, layers, tmp_path):
    require_emulator()
    path = write_model(tmp_path / "model.gguf", architecture, kind=kind, layers=layers)
    tokens, chunks = np.random.default_rng(0).integers(0, 512, 64), [49, 11, 1, 1]
    tuning = Tuning(cublas_least_tokens=48)
    emulated = partial(CudaBackend, device=EmulatedDevice(), tuning=tuning)
    _, got = Pipeline(path, emulated, step_tokens=64).logprobs(tokens, chunks)
    _, expected = Pipeline(path, ReferenceBackend, step_tokens=64).logprobs(tokens, chunks)
    errors = divergence(expected, got)
    # Rounding may flip an expert at a near tie, so a few positions are let off.
    assert np.quantile(errors, 0.9) < 1e-4 and errors[-2:].max() < 1e-3
