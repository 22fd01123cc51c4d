"""Whole models on the CUDA kernels, against the reference.

They take every path through the kernels, yet are small enough for the emulator and for
compute-sanitizer's racecheck.
"""

import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from shardline.kernels.batch import Limits
from shardline.kernels.cuda.backend import CudaBackend
from shardline.kernels.cuda.dry import DryCudaBackend
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.dry import DryGpu
from shardline.kernels.reference.backend import ReferenceBackend
from tests.kernels.harness import random_matrix
from tests.support.models import write_model
from tests.support.steps import Pipeline, divergence

TOKENS = np.random.default_rng(0).integers(0, 512, 400)


@pytest.mark.parametrize(
    ("architecture", "kind", "layers", "chunks", "kv_type"),
    [
        ("qwen2", None, 1, [260, 40, 1, 1], "f16"),
        ("qwen3", Q.Q8_0, 1, [11, 1, 1], "q8_0"),
        ("deepseek2", Q.Q8_0, 2, [40, 11, 3, 1, 1], "f16"),
        ("qwen35moe", Q.Q8_0, 4, [40, 11, 1, 1], "f16"),
        ("gpt-oss", Q.Q8_0, 1, [40, 11, 7, 1, 1], "f16"),
    ],
)
def test_prefill_and_decode_agree_with_the_reference(
    device, architecture, kind, layers, chunks, kv_type, tmp_path
):
    def on_cuda(limits, hidden):
        tuning = Tuning(cublas_least_tokens=128)
        return CudaBackend(replace(limits, kv_type=kv_type), hidden, device, tuning)

    path = write_model(tmp_path / "model.gguf", architecture, kind=kind, layers=layers)
    expected, got = (
        Pipeline(path, make, step_tokens=max(chunks), scored=8).logprobs(TOKENS, chunks)[1]
        for make in (ReferenceBackend, on_cuda)
    )
    errors = divergence(expected, got)
    # Rounding may flip an expert at a near tie, so a few positions are let off.
    assert np.quantile(errors, 0.9) < 1e-4 and errors[-2:].max() < 1e-3


def test_what_was_prepared_keeps_its_weights_allocated():
    backend = DryCudaBackend(Limits(1, 1, 1, 1, 1), 64, DryGpu().target)
    table = random_matrix(backend, 64, 64)
    held = weakref.ref(table)
    run = backend.prepare(partial(backend.look_up, table=table), lambda: None)
    del table
    assert held() is not None
    del run
    assert held() is None
