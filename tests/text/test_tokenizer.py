import random

import numpy as np
import pytest
from gguf import TokenType

from shardline.gateway.text import tokenizer as tokenizer_module
from shardline.gateway.text.tokenizer import Tokenizer
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError
from tests.support import synth_gguf

PRE = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TYPES = "tokenizer.ggml.token_type"
BYTE_LEVEL = synth_gguf.vocabulary(259)
SPELLINGS = dict(
    zip(
        [*range(33, 127), *range(161, 173), *range(174, 256), *range(33), *range(127, 161), 173],
        BYTE_LEVEL[TOKENS],
        strict=False,
    )
)
# Digits, contractions, CJK, combining marks, emoji and white space.
FRAGMENTS = [
    *("a", "Word", "1", "2024", "٣", "½", "'s", "'LL", "'re", "'", "’s", ".", "?!", "_", "\\"),
    *("漢字", "かな", "한", "。", "e\u0301", "\u0301", "कि", "ภาษาไทยที่", "🙂", "👩\u200d💻", "❤️"),
    *(" ", "  ", "\n", "\r\n", "\n\n", "\t", "\u00a0", "\u3000", "\u2028"),
]


def load(path, values):
    values = {key: value for key, value in values.items() if value is not None}
    synth_gguf.write_gguf(path, "llama", values, [], None)
    return Tokenizer(Checkpoint.open(path))


def pair_vocabulary(text, pre):
    """Merges that join all of `text`, so that what keeps its tokens apart is the pre-tokenizer."""
    spelled = "".join(SPELLINGS[byte] for byte in text.encode())
    parts = {spelled[i:j] for i in range(len(spelled)) for j in range(i + 2, i + 25)}
    parts = sorted((part for part in parts if len(part) > 1), key=lambda part: (len(part), part))
    return BYTE_LEVEL | {
        PRE: pre,
        TOKENS: BYTE_LEVEL[TOKENS] + [part for part in parts if part != "Ġt"],
        TYPES: BYTE_LEVEL[TYPES] + [int(TokenType.NORMAL)] * len(set(parts) - {"Ġt"}),
        "tokenizer.ggml.merges": [f"{p[:i]} {p[i:]}" for p in parts for i in range(1, len(p))],
    }


def with_tokens(extra):
    return BYTE_LEVEL | {
        TOKENS: BYTE_LEVEL[TOKENS] + list(extra),
        TYPES: BYTE_LEVEL[TYPES] + [int(kind) for kind in extra.values()],
    }


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_the_vector_sets(shared, name):
    path = shared / f"conformance/tokenizers/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(Checkpoint.open(path))
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) == 46
    for case, line in zip(cases[:-1], lines, strict=True):
        tokens = tokenizer.encode(case, parse_special=False).tolist()
        assert tokens == [int(token) for token in line.split()], case
        prefix = " " if case and tokenizer.is_sentencepiece else ""
        assert tokenizer.decode(tokens) == prefix + case


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|LL| pay| 12345|!|\n| e|\u0301|x| | 漢"),
        ("smollm", "I|'|LL| pay| |1|2|3|4|5|!|\n| e|\u0301|x| | 漢"),
        ("llama-bpe", "I|'LL| pay| |123|45|!\n| e|\u0301x| | 漢"),
        ("glm4", "I|'LL| pay| |123|45|!\n| e|\u0301x| | 漢"),
        ("qwen2", "I|'LL| pay| |1|2|3|4|5|!\n| e|\u0301x| | 漢"),
        ("qwen35", "I|'LL| pay| |1|2|3|4|5|!\n| e\u0301x| | 漢"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(tmp_path, pre, words):
    text = words.replace("|", "")
    tokenizer = load(tmp_path / "v.gguf", pair_vocabulary(text, pre))
    assert [tokenizer.spell(token) for token in tokenizer.encode(text)] == words.split("|")


def test_a_byte_without_a_token_is_left_out_but_keeps_its_neighbours_apart(tmp_path):
    values = pair_vocabulary("!!", "smollm")
    values[TOKENS] = ["unused" if text == SPELLINGS[4] else text for text in values[TOKENS]]
    tokenizer = load(tmp_path / "v.gguf", values)
    assert [tokenizer.spell(token) for token in tokenizer.encode("!\x04!a!!")] == [*"!!a", "!!"]


def test_any_text_survives_a_round_trip(tmp_path):
    tokenizer, rng = load(tmp_path / "v.gguf", BYTE_LEVEL), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*FRAGMENTS, "\0", "<|im_end|>"], k=rng.randrange(20)))
        assert tokenizer.decode(tokenizer.encode(text).tolist()) == text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({PRE: "gemma4"}, "the pre-tokenizer 'gemma4' is unknown"),
        ({PRE: None}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv' is not supported"),
        ({"tokenizer.ggml.merges": ["no such"]}, "the vocabulary is damaged"),
        ({TYPES: [1, 1]}, "259 tokens but 2 token types"),
    ],
)
def test_what_cannot_be_tokenized_rightly_is_refused(tmp_path, change, cause):
    with pytest.raises(ModelError, match=f"v.gguf: .*{cause}"):
        load(tmp_path / "v.gguf", BYTE_LEVEL | change)


def test_every_end_of_turn_token_ends_a_reply(tmp_path):
    control, normal = TokenType.CONTROL, TokenType.NORMAL
    extra = {"<|eot_id|>": control, "<|endoftext|>": normal, "<named>": control}
    extra |= {"<|user|>": control, "<|observation|>": control, "</s>": normal}
    values = with_tokens(extra) | {"tokenizer.ggml.eom_token_id": 261}
    ends = ["<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<named>"]
    for pre, expected in ("qwen2", ends), ("glm4", [*ends, "<|user|>", "<|observation|>"]):
        tokenizer = load(tmp_path / f"{pre}.gguf", values | {PRE: pre})
        assert list(map(tokenizer.spell, tokenizer.end_tokens)) == expected


def test_markup_stays_visible_and_user_tokens_always_match(tmp_path):
    extra = {"<think>": TokenType.CONTROL, "<é>": TokenType.USER_DEFINED}
    tokenizer = load(tmp_path / "v.gguf", with_tokens(extra))
    assert tokenizer.control_tokens == {257, 258}
    assert tokenizer.encode("<é>", parse_special=False).tolist() == [260]
    assert tokenizer.spell(260) == "<é>"


def test_there_is_never_a_second_bos(tmp_path):
    tokenizer = load(tmp_path / "v.gguf", BYTE_LEVEL | {"tokenizer.ggml.add_bos_token": True})
    for tokens in [5], [257, 5]:
        assert tokenizer.add_special(np.array(tokens), eos=True).tolist() == [257, 5]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_slices_give_the_ids_of_the_whole_text(shared, monkeypatch, name):
    tokenizer = Tokenizer(
        Checkpoint.open(shared / f"conformance/tokenizers/ggml-vocab-{name}.gguf")
    )
    rng = random.Random(0)
    words = [
        "the",
        "a",
        "é",
        "字",
        "12",
        "'s",
        "_",
        ".",
        "\n",
        " ",
        " ",
        " ",
        "<s>",
        "<|endoftext|>",
    ]
    texts = ["".join(rng.choices(words, k=200)) for _ in range(50)]
    whole = [tokenizer.encode(text).tolist() for text in texts]
    monkeypatch.setattr(tokenizer_module, "_SLICE_CHARACTERS", 1)
    assert [tokenizer.encode(text).tolist() for text in texts] == whole
    monkeypatch.setattr(tokenizer_module, "MAX_UNBROKEN_CHARACTERS", 9)
    assert tokenizer.decode(tokenizer.encode("ab" * 50).tolist()).lstrip() == "ab" * 50
