"""Trained models from the hub, through a server, against what transformers makes of them.

By default SmolVLM gets one picture, and the workers are threads. CONFORMANCE=all sends all, on Ray.
"""

import json
import os
import re

import numpy as np
import pytest

from tests.pictures.drawings import part, text, user
from tests.support import threaded
from tests.support.server import SHARDLINE, Server

EVERYTHING = os.environ.get("CONFORMANCE") == "all"


def serve(repository, *flags):
    command = SHARDLINE if EVERYTHING else threaded.COMMAND
    return Server("-hf", repository, "-dev", "none", *flags, command=command)


def post(server, path, **body):
    reply = server.client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.fixture
def expected(shared):
    return json.loads((shared / "conformance/encoders/encoders.json").read_text())


def test_smolvlm_s_prompts_and_answers(shared):
    folder = shared / "conformance/images"
    cases = list(json.loads((folder / "smolvlm.json").read_text())["cases"].items())
    with serve("HuggingFaceTB/SmolVLM-256M-Instruct", "-c", "2048") as server:
        for name, case in cases if EVERYTHING else cases[:1]:
            picture, wanted = part((folder / name).read_bytes()), case["transformers"]
            body = {"messages": [user(picture, text(case["question"]))], "temperature": 0}
            reply = post(server, "/v1/chat/completions", max_tokens=30, **body)
            assert reply["usage"]["prompt_tokens"] == wanted["prompt_tokens"]
            assert reply["choices"][0]["message"]["content"].strip() == wanted["answer"].strip()

            marked = post(server, "/apply-template", **body)["prompt"]
            prompt = {"prompt_string": marked, "multimodal_data": [picture["image_url"]["url"]]}
            raw = post(server, "/completion", prompt=prompt, n_predict=1)
            assert re.sub("(<image>){64}", "<image>*64", raw["prompt"]) == wanted["prompt"]
            assert raw["tokens_cached"] > wanted["prompt_tokens"] - 32


def test_minilm_s_embeddings(expected, record_property):
    cases = expected["all-MiniLM-L6-v2"]
    with serve("sentence-transformers/all-MiniLM-L6-v2") as server:
        reply = post(server, "/v1/embeddings", input=[case["text"] for case in cases])
    assert reply["usage"]["prompt_tokens"] == sum(len(case["tokens"]) for case in cases)
    ours, theirs = (np.array([x["embedding"] for x in each]) for each in (reply["data"], cases))
    least = float(((ours * theirs).sum(1) / np.linalg.norm(theirs, axis=1)).min())
    record_property("cosine", least)
    assert least >= 0.998


def test_minilm_s_scores(expected, record_property):
    errors = []
    with serve("cross-encoder/ms-marco-MiniLM-L6-v2", "--rerank") as server:
        for case in expected["ms-marco-MiniLM-L6-v2"]:
            reply = post(server, "/v1/rerank", query=case["query"], documents=case["documents"])
            assert reply["usage"]["prompt_tokens"] == sum(map(len, case["tokens"]))
            assert reply["results"][0]["index"] == np.argmax(case["scores"])
            errors += [x["relevance_score"] - case["scores"][x["index"]] for x in reply["results"]]
    record_property("error", max(map(abs, errors)))
    assert max(map(abs, errors)) <= 0.2
