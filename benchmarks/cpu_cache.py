"""Measure how far a Q8_0 KV cache moves a model's predictions from an F16 one's, on the CPU.

python -m benchmarks.cpu_cache MODEL.gguf LICENSE
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from shardline.gateway.text.tokenizer import Tokenizer
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.cpu.threads import available_threads
from shardline.model.checkpoint import Checkpoint
from tests.support.steps import divergence, logprobs

CONTEXT, CHUNK = 2048, 64


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, help=f"its first {CONTEXT} tokens are used")
    args = parser.parse_args()

    checkpoint = Checkpoint.open(args.model)
    tokens = Tokenizer(checkpoint).encode(args.text.read_text("utf-8-sig"))[:CONTEXT]
    chunks = np.split(tokens, range(CHUNK, len(tokens), CHUNK))
    make = partial(CpuBackend, threads=available_threads())
    runs = [
        logprobs(
            make, Limits(CHUNK, CHUNK, CONTEXT // PAGE_TOKENS, 1, CONTEXT, kind), checkpoint, chunks
        )
        for kind in ("f16", "q8_0")
    ]
    kl = np.concatenate([*map(divergence, *runs)])
    print(f"KL over {len(kl)} tokens: median {np.median(kl):.2g}, mean {kl.mean():.2g}")


if __name__ == "__main__":
    main()
