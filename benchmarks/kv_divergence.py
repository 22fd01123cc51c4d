#!/usr/bin/env python3
"""Measure how far a q8_0 KV cache moves a model's predictions on a text, on the CPU.

python -m benchmarks.kv_divergence MODEL TEXT_FILE
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardline.gateway.text.tokenizer import Tokenizer
from shardline.kernels.batch import Floats, Limits
from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cpu.threads import available_threads
from shardline.model.checkpoint import Checkpoint
from tests.support.steps import Pipeline, divergence

CHUNKS = [128] * 16


def predictions(model: str, text: str, kv_type: str) -> Floats:
    def make(limits: Limits, hidden: int) -> CpuBackend:
        return CpuBackend(replace(limits, kv_type=kv_type), hidden, available_threads())

    tokens = Tokenizer(Checkpoint.open(model)).encode(text)
    if len(tokens) < sum(CHUNKS):
        raise SystemExit(f"The text has {len(tokens)} tokens, and {sum(CHUNKS)} are needed.")
    return Pipeline(model, make, context=sum(CHUNKS), scored=16).logprobs(tokens, CHUNKS)[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    text = args.text.read_text()
    errors = divergence(*(predictions(args.model, text, kind) for kind in ("f16", "q8_0")))
    print(
        f"KL over {len(errors)} positions: median {np.median(errors):.2g}, mean {errors.mean():.2g}"
    )
