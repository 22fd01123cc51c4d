"""A job's sampling values, completed from the server's defaults."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from shardline.engine.request import Sampling
from shardline.gateway.generation.job import Job
from shardline.gateway.text.checks import Check
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.tokenizer import Tokenizer

SEEDS = 1 << 32
# Dividing a float32 logit by less than this could overflow, and the result is greedy anyway.
_LEAST_TEMPERATURE = 1e-6
# The samplers that we have, in the order that they run, with the values that turn each off.
_SAMPLERS: dict[str, dict[str, Any]] = {
    "penalties": {"repeat_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "temperature": {"temperature": 1.0},
}


def resolve_sampling(
    job: Job, defaults: Sampling, tokenizer: Tokenizer, banned: Sequence[int], check: Check
) -> Sampling:
    sampling = replace(defaults, **job.sampling)
    if job.samplers is not None:
        sampling = _keep_samplers(sampling, job.samplers)
    biases = _biases(job, tokenizer, check) if job.logit_bias else defaults.logit_bias
    return replace(
        sampling,
        temperature=sampling.temperature if sampling.temperature >= _LEAST_TEMPERATURE else 0.0,
        top_k=sampling.top_k if 0 < sampling.top_k < len(tokenizer) else 0,
        logit_bias=biases | dict.fromkeys(banned, -math.inf),
    )


def first_seed(job: Job, default: int | None) -> int:
    """As in llama-server, -1 asks for a random seed, also when it is written as unsigned."""
    seed = default if job.seed is None else job.seed
    return random.randrange(SEEDS) if seed is None or seed in (-1, SEEDS - 1) else seed


def _keep_samplers(sampling: Sampling, names: Sequence[str]) -> Sampling:
    for name, neutral in _SAMPLERS.items():
        if name not in names:
            sampling = replace(sampling, **neutral)
    active = [name for name, off in _SAMPLERS.items() if replace(sampling, **off) != sampling]
    if [name for name in names if name in active] != active:
        raise RequestError("samplers", f"the order is fixed: {', '.join(_SAMPLERS)}")
    return sampling


def _biases(job: Job, tokenizer: Tokenizer, check: Check) -> dict[int, float]:
    biases: dict[int, float] = {}
    for key, bias in job.logit_bias:
        if isinstance(key, int):
            tokenizer.check(key, "logit_bias")
            biases[key] = biases.get(key, 0.0) + bias
            continue
        check()
        tokens, counts = np.unique(tokenizer.encode(key, False, check), return_counts=True)
        for token, count in zip(tokens.tolist(), counts.tolist(), strict=True):
            biases[token] = biases.get(token, 0.0) + count * bias
    return biases
