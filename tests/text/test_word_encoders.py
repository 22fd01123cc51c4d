"""WordPiece and Unigram from GGUF metadata. tests/hub compares them with tokenizer.json."""

import json
import random

import numpy as np
import pytest
from gguf import GGUFWriter, TokenType

from shardline.gateway.text import tokenizer as tokenizer_module
from shardline.gateway.text.tokenizer import Tokenizer
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError
from tests.support.hub_encoders import character_map, random_texts

WORDS = ["▁a", "a", "b", "▁ab", "▁,", *"<s>/"]
TABLE = character_map({"Ａ": "a", "\n": " "})


@pytest.fixture
def load(tmp_path):
    def load(model, words=WORDS, added=(), **keys):
        special = ["<s>", "<pad>", "</s>", "<unk>"]
        if model == "bert":  # as the oldest files name them
            special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
            keys = {"cls_token_id": 0, "seperator_token_id": 2, "unknown_token_id": 3} | keys
        types = [TokenType.CONTROL] * 4 + [TokenType.NORMAL] * len(words)
        keys = {
            "model": model,
            "tokens": [*special, *words, *added],
            "token_type": list(map(int, types + [TokenType.USER_DEFINED] * len(added))),
            "scores": [0.0] * 4 + [-3.0] * (len(words) + len(added)),
            "precompiled_charsmap": TABLE,
        } | keys
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        writer = GGUFWriter(path, "bert")
        adders = {str: writer.add_string, int: writer.add_uint32, bool: writer.add_bool}
        for key, value in keys.items():
            adders.get(type(value), writer.add_array)(f"tokenizer.ggml.{key}", value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Tokenizer(Checkpoint.open(path))

    return load


def cut(tokenizer, text):
    return "|".join(map(tokenizer.spell, tokenizer.encode(text)))


def test_a_trained_model_gives_the_tokens_of_transformers(shared):
    folder = shared / "conformance/encoders"
    tokenizer = Tokenizer(Checkpoint.open(folder / "all-MiniLM-L6-v2-q8_0.gguf"))
    cases = json.loads((folder / "encoders.json").read_bytes())
    for case in cases["all-MiniLM-L6-v2"]:
        tokens = tokenizer.add_special(tokenizer.encode(case["text"]), eos=True)
        assert tokens.tolist() == case["tokens"]
    for case in cases["ms-marco-MiniLM-L6-v2"]:
        for document, expected in zip(case["documents"], case["tokens"], strict=True):
            tokens, types = tokenizer.pair(*map(tokenizer.encode, (case["query"], document)))
            assert tokens.tolist() == expected and types.argmax() == expected.index(102) + 1


def test_a_word_with_a_gap_or_over_100_characters_is_unknown(load):
    tokenizer = load("bert")
    assert cut(tokenizer, "ÁBa,a abc") == " ab|a| ,| a|[UNK]"
    assert [len(tokenizer.encode("a" * size)) for size in (100, 101)] == [100, 1]


def test_a_file_that_does_not_say_is_cased_if_it_has_capitals(load):
    assert cut(load("bert", [*WORDS, "▁A"]), "A á") == " A|[UNK]"
    assert cut(load("bert", [*WORDS, "▁A"], **{"normalizer.lowercase": True}), "A á") == " a| a"


def test_an_added_word_is_found_in_any_case(load):
    assert cut(load("bert", added=["▁covid-19"]), "a COVID-19,") == " a| covid-19| ,"


@pytest.mark.parametrize(
    ("model", "text", "types"),
    [("bert", "[CLS] a[SEP] ab[SEP]", [0, 0, 0, 1, 1]), ("t5", "<s> a</s></s> ab</s>", [0] * 6)],
)
def test_a_pair_has_its_familys_separators(load, model, text, types):
    tokenizer = load(model)
    pair = tokenizer.pair(tokenizer.encode("a"), tokenizer.encode("ab"))
    assert (tokenizer.decode(pair[0].tolist()), pair[1].tolist()) == (text, types)
    assert [each.dtype for each in pair] == [np.int32] * 2
    assert tokenizer.add_special(tokenizer.encode(""), eos=True).tolist() == [0, 2]


@pytest.mark.parametrize(("model", "text"), [("bert", "[CLS]a[SEP]"), ("t5", "<s>a</s>")])
def test_a_quoted_separator_can_stay_text(load, model, text):
    tokenizer = load(model)
    assert tokenizer.encode(text).tolist() == [0, 4, 2]
    assert not {0, 2} & {*tokenizer.encode(text, parse_special=False).tolist()}


@pytest.mark.parametrize(
    ("model", "squeezes", "prefixes"),
    [("bert", True, True), *(("t5", a, b) for a in (False, True) for b in (False, True))],
)
def test_slices_give_the_ids_of_the_whole_text(load, monkeypatch, model, squeezes, prefixes):
    tokenizer = load(model, remove_extra_whitespaces=squeezes, add_space_prefix=prefixes)
    texts = random_texts(200, ["a b"] * 10)
    whole = [tokenizer.encode(text).tolist() for text in texts]
    monkeypatch.setattr(tokenizer_module, "_SLICE_CHARACTERS", 1)
    assert [tokenizer.encode(text).tolist() for text in texts] == whole


@pytest.mark.parametrize(
    "keys", [{"scores": [0.0]}, {"precompiled_charsmap": TABLE[:99]}, {"words": []}]
)
def test_a_damaged_unigram_is_refused(load, keys):
    with pytest.raises(ModelError, match="the vocabulary is damaged"):
        load("t5", **keys)


def test_a_damaged_character_map_is_refused_or_harmless(load):
    rng, used = random.Random(0), [at for at, byte in enumerate(TABLE) if byte]
    for _ in range(60):
        table = bytearray(TABLE)
        table[rng.choice(used)] = rng.randrange(256)
        try:
            tokenizer = load("t5", precompiled_charsmap=bytes(table))
        except ModelError as error:
            assert "the vocabulary is damaged" in str(error)
        else:
            assert len(tokenizer.encode("aＡ\nb é漢"))
