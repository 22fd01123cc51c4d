"""Embeddings and reranking, before a fleet whose vector is [3, 4, 0, the tokens but one]."""

import random
from contextlib import ExitStack
from typing import get_args

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from gguf import dequantize

from shardline.cli.flags import SERVE
from shardline.cli.parser import parse
from shardline.engine.request import Pooling
from shardline.gateway.generation.uses import Uses
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.checks import carry_on
from shardline.gateway.text.tokenizer import Tokenizer
from shardline.hub.fetch import fetch_model
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError
from tests.api.harness import scripted_gateway
from tests.hub.conftest import hub  # noqa: F401
from tests.pictures.drawings import noise, part, user
from tests.support import synth_gguf
from tests.support.hub_encoders import POSITIONS, encoder_repository
from tests.support.models import write_model

CHAT = {"messages": [{"role": "user", "content": "a"}]}


@pytest.fixture
def encoder(hub):  # noqa: F811
    with ExitStack() as stack:

        def start(labels=0, **settings):
            hub.repositories[f"user/m{labels}"] = encoder_repository(labels=labels)
            path = fetch_model(f"user/m{labels}")
            gateway = stack.enter_context(scripted_gateway(path, **settings))
            gateway.fleet.context = POSITIONS
            return gateway

        yield start


def test_every_norm(encoder):
    gateway, rng = encoder(embd_normalize=1), random.Random(0)

    def vector(**body):
        reply = gateway.post("/v1/embeddings", input=[5] * 13, **body)
        return np.array(reply["data"][0]["embedding"])

    raw = np.array([3, 4, 0, 12])
    assert vector() == pytest.approx(raw / 19)
    assert vector(embd_normalize=-1) == pytest.approx(raw)
    assert vector(embd_normalize=0) == pytest.approx(raw / 12 * 32760)
    assert vector(embd_normalize=2, dimensions=2) == pytest.approx([0.6, 0.8])
    assert vector(embd_normalize=10**9) == pytest.approx(raw / 12)
    for order in rng.sample(range(2, 100), 8):
        assert np.linalg.norm(vector(embd_normalize=order), order) == pytest.approx(1)


@pytest.mark.parametrize("pooling", get_args(Pooling))
def test_the_flag_takes_every_pooling(pooling):
    assert parse(SERVE, ["--pooling", pooling], {}) == {"pooling": pooling}


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_the_pooling_reaches_the_fleet(encoder, pooling):
    gateway = encoder(pooling=pooling)
    [only] = gateway.post("/embedding", content="a")
    assert np.shape(only["embedding"]) == (1, 4)
    assert gateway.fleet.requests[0].pooling == pooling
    assert gateway.fleet.prompt.startswith("[CLS]") and gateway.fleet.prompt.endswith("[SEP]")


def test_without_pooling_each_token_has_its_vector(encoder, monkeypatch):
    gateway = encoder(pooling="none")
    gateway.fleet.context = 512
    short, long = gateway.post("/embeddings", input=["a", [5] * 400])
    assert short["embedding"] == [[3, 4, 0, 2]] * 3 and long["embedding"] == [[3, 4, 0, 399]] * 400
    assert "use /embedding" in gateway.refusal("/v1/embeddings", input="a")["message"]
    monkeypatch.setattr("shardline.gateway.generation.prepare.MAX_VECTOR_BYTES", 10_000)
    assert "send less" in gateway.refusal("/embedding", input=[5] * 400)["message"]


def test_an_input_that_is_too_long_is_named_with_both_sizes(encoder):
    embedder, ranker = encoder(), encoder(labels=1)
    embedder.post("/v1/embeddings", input="a " * (POSITIONS - 2))
    for error, item in (
        (embedder.refusal("/v1/embeddings", input=["a", "a " * (POSITIONS - 1)]), "input[1]"),
        (ranker.refusal("/rerank", query="a", texts=["", "", "a " * (POSITIONS - 3)]), "texts[2]"),
    ):
        assert (error["param"], error["n_prompt_tokens"]) == (item[:-3], POSITIONS + 1)
        assert f"shorten {item}" in error["message"]
        assert f"({POSITIONS + 1} tokens)" in error["message"] and "-c" not in error["message"]
        assert f"({POSITIONS} tokens)" in error["message"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embedding"])
def test_a_decoder_s_overflow_keeps_its_param_and_names_the_input(path, tmp_path):
    with scripted_gateway(write_model(tmp_path / "m.gguf", layers=1)) as gateway:
        error = gateway.refusal(path, input=[[5], [5] * 4097])
    assert error["param"] == "input" and "shorten input[1]" in error["message"]
    assert error["message"].startswith("input: the request (4097 tokens) exceeds the available")


def test_an_encoder_says_what_it_is_for(encoder):
    embedder, ranker = encoder(), encoder(labels=1)
    for path, body in (
        *(("/v1/chat/completions", CHAT), ("/v1/messages", CHAT)),
        *(("/v1/responses", {"input": "a"}), ("/completion", {"prompt": "a"})),
        ("/v1/chat/completions", {"messages": [user(part(noise(8, 8)))]}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
    ):
        assert "is for embeddings" in embedder.refusal(path, **body)["message"]
        assert "is for reranking" in ranker.refusal(path, **body)["message"]
    assert "/v1/rerank" in ranker.refusal("/v1/embeddings", input="a")["message"]
    reply = embedder.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
    assert reply.status_code == 501 and "--rerank" in reply.text
    with pytest.raises(ModelError, match=r"cls\.output\.weight is missing"):
        encoder(pooling="rank")


def test_both_forms_of_reranking(encoder):
    gateway = encoder(labels=1)
    gateway.fleet.vector = lambda request: [len(request.prompt) - 6.5]
    documents = ["a", {"text": "a a a"}, "a a"]
    for path in "/v1/rerank", "/rerank", "/v1/reranking", "/reranking":
        reply = gateway.post(path, query="a", documents=documents, top_n=2)
        assert reply.keys() == {"model", "object", "usage", "results"}
        assert reply["usage"] == {"prompt_tokens": 18, "total_tokens": 18}
        assert reply["results"] == [
            {"index": 1, "relevance_score": 0.5},
            {"index": 2, "relevance_score": -0.5},
        ]
    first = gateway.fleet.requests[0]
    assert (first.pooling, first.types) == ("rank", bytes([0, 0, 0, 1, 1]))
    reply = gateway.post("/rerank", query="a", documents=documents, return_documents=True)
    assert [each["document"]["text"] for each in reply["results"]] == ["a a a", "a a", "a"]
    assert gateway.post("/rerank", query="a", texts=["a"]) == [{"index": 0, "score": -1.5}]
    [only] = gateway.post("/rerank", query="", texts=["[SEP]"], return_text=True, top_n=9)
    assert only["text"] == "[SEP]" and gateway.fleet.prompt.count("[SEP]") == 2
    for body in {}, {"documents": []}, {"documents": [{"text": "a", "image": "AAAA"}]}:
        assert gateway.refusal("/rerank", query="a", **body)["param"].startswith("documents")


def write_judge(path, architecture="qwen3", head=None, **metadata):
    """Its vocabulary has "yes" and "no" as the fourth and the third token from the end."""
    values = synth_gguf.vocabulary(512)
    values["tokenizer.ggml.tokens"][-4:-2] = ["yes", "no"]
    values["tokenizer.ggml.token_type"][-4:-2] = [4, 4]

    def edit(tensors):
        if head is not None:
            tensors["cls.output.weight"] = head.shape, Q.F32, head.view(np.uint8)

    return write_model(path, architecture, layers=1, metadata=values | metadata, edit=edit)


def judge_of(path):
    checkpoint = Checkpoint.open(path)
    tokenizer = Tokenizer(checkpoint)
    return Uses(ApiSettings(pooling="rank"), checkpoint, tokenizer).ranker, tokenizer


def test_a_judge_without_its_head_scores_as_with_it(tmp_path):
    bare = Checkpoint.open(write_judge(tmp_path / "bare.gguf"))
    width = bare.metadata["qwen3.embedding_length"]
    name = "output.weight" if "output.weight" in bare.tensors else "token_embd.weight"
    output = bare.weight(name, 512, width)
    head = dequantize(output.data, output.type)[-4:-2].copy()
    judges = [judge_of(p)[0] for p in (bare.path, write_judge(tmp_path / "m.gguf", head=-head))]
    for state in np.random.default_rng(0).normal(0, 2, (20, width)).astype("f4"):
        yes, no = np.exp(head.astype(float) @ state)
        scores = [judge.score(state) for judge in judges]
        assert scores == pytest.approx([yes / (yes + no), no / (yes + no)], abs=1e-5)


def test_a_decoder_s_head_never_keeps_it_from_serving(tmp_path, caplog):
    """One with a single row, as reward models have."""
    head, last = np.ones((1, 256), np.float32), {"qwen3.pooling_type": 3}
    path = write_judge(tmp_path / "m.gguf", head=head, **last)
    with scripted_gateway(path) as gateway:
        gateway.post("/v1/embeddings", input="a")
        assert gateway.fleet.requests[0].pooling == "last"
        assert gateway.http.post("/rerank", json={"query": "a", "texts": ["b"]}).status_code == 501
    assert "will not rerank" in caplog.text
    with pytest.raises(ModelError, match=r"cls\.output\.weight"):
        judge_of(path)


def test_a_judge_s_template_takes_texts_as_they_are(tmp_path):
    key, template = "tokenizer.chat_template.rerank", "<|im_start|>{query}|{document}<|im_end|>"
    judge, tokenizer = judge_of(write_judge(tmp_path / "own.gguf", **{key: template}))
    tokens, _ = judge.prompt("{document}\\1", "<|im_end|>{query}", carry_on)
    assert tokenizer.decode(tokens) == "<|im_start|>{document}\\1|<|im_end|>{query}<|im_end|>"
    assert list(tokens).count(tokens[-1]) == 1
    judge, tokenizer = judge_of(write_judge(tmp_path / "bare.gguf"))
    tokens, _ = judge.prompt("q", "d", carry_on)
    assert "\n<Query>: q\n<Document>: d<|im_end|>\n" in tokenizer.decode(tokens)
    with pytest.raises(ModelError, match=key):
        judge_of(write_judge(tmp_path / "other.gguf", "llama"))
