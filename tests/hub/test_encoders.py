"""BERT and XLM-RoBERTa from safetensors, against their tokenizer.json, NumPy and llama.cpp."""

import json
import os

import numpy as np
import pytest
import tokenizers
from gguf import PoolingType
from huggingface_hub import hf_hub_download
from safetensors.numpy import load, save

from shardline.gateway.text.tokenizer import Tokenizer
from shardline.hub.errors import HubError
from shardline.hub.fetch import fetch_model
from shardline.kernels.reference.stack import ReferenceStack
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.bert import Bert
from shardline.model.encoder.config import read_bert_config
from tests.support import hub as llama
from tests.support.hub_encoders import (
    POSITIONS,
    WIDTH,
    encoder_output,
    encoder_repository,
    modules,
    random_texts,
    unigram,
    wordpiece,
)
from tests.support.oracle import llama_server

TEXTS = ["the cat", "there, 12 cats <sing>", "é" * 40]


@pytest.fixture
def converted(hub):
    def convert(files):
        name = f"user/tiny{len(hub.repositories)}"
        hub.repositories[name] = files
        return Checkpoint.open(fetch_model(name))

    return convert


def assert_tokenizes_alike(checkpoint, source, count):
    reference = tokenizers.Tokenizer.from_str(json.dumps(source))
    reference.padding = reference.truncation = None
    ours, reference = Tokenizer(checkpoint), reference.compile()
    texts = random_texts(count, [each["content"] for each in source["added_tokens"]])
    for query, document in zip(texts, reversed(texts), strict=True):
        alone = reference.encode(query, add_special_tokens=False)
        assert ours.encode(query).tolist() == list(alone.ids), query
        tokens, types = ours.pair(ours.encode(query), ours.encode(document))
        both = reference.encode((query, document))
        assert (tokens.tolist(), types.tolist()) == (list(both.ids), list(both.type_ids))
    assert ours.add_special(ours.encode("a"), True).tolist() == list(reference.encode("a").ids)


@pytest.mark.parametrize(
    "source",
    [
        *(wordpiece(), wordpiece(False), wordpiece(True, False), wordpiece(False, True)),
        *(unigram(), unigram(False), unigram(False, False)),
    ],
)
def test_random_text_is_cut_as_by_the_repositorys_tokenizer(converted, source):
    assert_tokenizes_alike(converted(encoder_repository(tokenizer=source)), source, 300)


@pytest.mark.skipif(
    os.environ.get("CONFORMANCE") != "all", reason="1 GB from the hub; CONFORMANCE=all runs it"
)
@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "google-bert/bert-base-cased",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_the_same_holds_for_trained_models(name):
    with open(hf_hub_download(name, "tokenizer.json"), "rb") as source:
        assert_tokenizes_alike(Checkpoint.open(fetch_model(name)), json.load(source), 5000)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_llama_cpp_gets_the_sources_embeddings(converted, llama_cpp, kind):
    files = encoder_repository(kind)
    checkpoint = converted(files)
    assert checkpoint.get("bert.context_length", int) == POSITIONS
    assert not any(name.startswith("cls") for name in checkpoint.tensors)
    with llama_server(llama_cpp, checkpoint.path, "--embeddings") as http:
        rows = http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    tokenizer = Tokenizer(checkpoint)
    for text, row in zip(TEXTS, rows, strict=True):
        tokens = tokenizer.add_special(tokenizer.encode(text), eos=True)
        expected = encoder_output(files, tokens, np.zeros_like(tokens))
        assert row["embedding"] @ expected / np.linalg.norm(expected) > 0.9995


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_llama_cpp_gets_the_sources_scores_though_with_one_token_type(converted, llama_cpp, kind):
    files = encoder_repository(kind, labels=1)
    checkpoint = converted(files)
    assert checkpoint.get("bert.pooling_type", int) == PoolingType.RANK
    with llama_server(llama_cpp, checkpoint.path, "--rerank") as http:
        results = http.post("/v1/rerank", json={"query": "a cat", "documents": TEXTS}).json()
    scores = {each["index"]: each["relevance_score"] for each in results["results"]}
    tokenizer = Tokenizer(checkpoint)
    for index, text in enumerate(TEXTS):
        tokens, _ = tokenizer.pair(tokenizer.encode("a cat"), tokenizer.encode(text))
        [expected] = encoder_output(files, tokens, np.zeros_like(tokens))
        assert scores[index] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("labels", [0, 1])
def test_shardline_gets_the_sources_embeddings_and_scores(converted, kind, labels):
    files = encoder_repository(kind, labels)
    checkpoint = converted(files)
    tokenizer, config = Tokenizer(checkpoint), read_bert_config(checkpoint)
    model = Bert(checkpoint, config, ReferenceStack, POSITIONS)
    for text in TEXTS:
        tokens, types = tokenizer.pair(tokenizer.encode("a cat"), tokenizer.encode(text))
        [[ours]] = model.run(tokens, types, np.array([len(tokens)]), [config.pooling])()
        np.testing.assert_allclose(ours, encoder_output(files, tokens, types), atol=0.03)


def test_old_names_of_norms_are_read_and_a_language_models_head_is_left_out(converted):
    files = encoder_repository()
    weights = load(files["model.safetensors"])
    old = {
        "bert."
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in weights.items()
    }
    old["cls.predictions.bias"] = np.zeros(128, "f4")
    checkpoint = converted(files | {"model.safetensors": save(old)})
    assert checkpoint.tensors.keys() == converted(files).tensors.keys()
    [scales] = checkpoint.weight("token_embd_norm.weight", WIDTH).floats()
    np.testing.assert_array_equal(scales, weights["embeddings.LayerNorm.weight"])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, PoolingType.CLS),
        ({"pooling_mode_lasttoken": True}, PoolingType.LAST),
        ({"pooling_mode": "mean"}, PoolingType.MEAN),
        ({"pooling_mode": ["cls"]}, PoolingType.CLS),
    ],
)
def test_pooling_comes_from_sentence_transformers_files(converted, settings, expected):
    checkpoint = converted(encoder_repository() | modules(settings, "Normalize"))
    assert checkpoint.get("bert.pooling_type", int) == expected


WHOLE = encoder_repository()
TWO_MODES = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (encoder_repository(hidden_act="relu"), "hidden_act is relu"),
        (encoder_repository(position_embedding_type="alibi"), "position_embedding_type is alibi"),
        (encoder_repository(vocab_size=20), "the model has 20 tokens"),
        (encoder_repository(tokenizer=llama.tokenizer()), "neither BERT's WordPiece"),
        (encoder_repository(tokenizer=unigram() | {"normalizer": {"type": "NFD"}}), "neither"),
        (WHOLE | modules({"pooling_mode_max_tokens": True}), "pooling is 'max_tokens'"),
        (WHOLE | modules(TWO_MODES), "'cls_token and mean_tokens'"),
        (WHOLE | modules({"pooling_mode": "cls"}, "Dense"), "a Dense module"),
    ],
)
def test_what_would_give_other_vectors_is_refused_before_its_weights_come(
    hub, converted, files, message
):
    with pytest.raises(HubError, match=message):
        converted(files)
    assert "model.safetensors" not in hub.downloads and not list(hub.home.rglob("tiny0-Q8*"))


def test_a_head_that_gives_no_single_score_is_refused(converted):
    with pytest.raises(HubError, match="classifier with 3 labels"):
        converted(encoder_repository(labels=3))
    files = encoder_repository(labels=1)
    weights = {n: x for n, x in load(files["model.safetensors"]).items() if "pooler" not in n}
    with pytest.raises(HubError, match=r"no pooler\.dense\.weight"):
        converted(files | {"model.safetensors": save(weights)})
