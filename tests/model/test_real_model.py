"""The default model, from the hub and through a server, against llama.cpp on real text."""

import os

import numpy as np
import pytest

from tests.support.oracle import llama_server, next_logprobs
from tests.support.server import ROOT, Server
from tests.support.steps import divergence

VOCABULARY = 49152


@pytest.mark.skipif(
    os.environ.get("CONFORMANCE") != "all", reason="minutes of llama.cpp; CONFORMANCE=all runs it"
)
@pytest.mark.timeout(900)
def test_smollm2_agrees_with_llama_cpp(llama_cpp, record_property):
    text = (ROOT / "LICENSE").read_text()
    flags = "-hf", "HuggingFaceTB/SmolLM2-135M-Instruct", "-dev", "none", "-c", "4096"
    with Server(*flags) as server:
        path = server.client.get("/props").json()["model_path"]
        with llama_server(llama_cpp, path, "-c", "4096", "-np", "1", "-fa", "off") as oracle:
            both = oracle, server.client
            expected, tokens = (
                http.post("/tokenize", json={"content": text}).json()["tokens"] for http in both
            )
            assert tokens == expected and len(tokens) > 2020
            ends = [*range(100, 2000, 300), *range(2001, 2020, 2)]
            rows = [
                [next_logprobs(http, tokens[:end], VOCABULARY) for end in ends] for http in both
            ]
    errors = divergence(*rows)
    record_property("kl", float(np.median(errors)))
    assert np.median(errors) <= 0.02 and np.median(errors[-10:]) <= 0.02
