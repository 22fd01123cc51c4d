"""Translates the tokenizer.json of BERT (WordPiece) or XLM-RoBERTa (Unigram) into GGUF metadata."""

import base64

import gguf
from gguf import TokenType

from shardline.hub.source import ADVICE
from shardline.hub.vocabulary import Json, steps_of, token_table

_UNKNOWN = f"its tokenizer is neither BERT's WordPiece nor XLM-RoBERTa's Unigram. {ADVICE}"
_UNUSED_SCORE = -1e4


def add_word_vocabulary(writer: gguf.GGUFWriter, tokenizer: Json, size: int) -> None:
    # Older files do not name the type of their model.
    is_unigram = isinstance(tokenizer["model"]["vocab"], list)
    tokens, types = (_add_unigram if is_unigram else _add_wordpiece)(writer, tokenizer, size)
    names = (
        ("<s>", "</s>", "<unk>", "<pad>") if is_unigram else ("[CLS]", "[SEP]", "[UNK]", "[PAD]")
    )
    if missing := [name for name in names if name not in tokens]:
        raise ValueError(f"its tokenizer has no {missing[0]}. {ADVICE}")
    start, end, unknown, padding = map(tokens.index, names)
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(start)
    writer.add_eos_token_id(end)
    writer.add_sep_token_id(end)
    writer.add_unk_token_id(unknown)
    writer.add_pad_token_id(padding)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(is_unigram)  # a second separator within a pair


def _add_wordpiece(
    writer: gguf.GGUFWriter, tokenizer: Json, size: int
) -> tuple[list[str], list[TokenType]]:
    match tokenizer:
        case {
            "model": {"continuing_subword_prefix": "##"},
            "normalizer": {"type": "BertNormalizer", "handle_chinese_chars": True} as normalizer,
            "pre_tokenizer": {"type": "BertPreTokenizer"},
        }:
            lowercase, strips = normalizer["lowercase"], normalizer.get("strip_accents")
        case _:
            raise ValueError(_UNKNOWN)
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    if strips is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strips)

    def spelled(text: str, kind: TokenType) -> str:
        if kind not in (TokenType.NORMAL, TokenType.USER_DEFINED):
            return text
        return text[2:] if text.startswith("##") and text != "##" else f"▁{text}"

    known = {token: text for text, token in tokenizer["model"]["vocab"].items()}
    tokens, types = token_table(tokenizer, known, size)
    return list(map(spelled, tokens, types)), types


def _add_unigram(
    writer: gguf.GGUFWriter, tokenizer: Json, size: int
) -> tuple[list[str], list[TokenType]]:
    squeezes, prefixes = False, None
    for step in steps_of(tokenizer["normalizer"]) + steps_of(tokenizer["pre_tokenizer"]):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": str(table)}:
                writer.add_precompiled_charsmap(base64.b64decode(table))
            case {"type": "WhitespaceSplit" | "Strip"} | {"pattern": {"Regex": " {2,}"}}:
                squeezes = True
            case {"type": "Metaspace"}:
                never = step.get("prepend_scheme") == "never"
                prefixes = step.get("add_prefix_space", not never)
            case _:
                raise ValueError(_UNKNOWN)
    if prefixes is None or tokenizer["model"].get("byte_fallback"):
        raise ValueError(_UNKNOWN)
    writer.add_tokenizer_model("t5")
    writer.add_add_space_prefix(prefixes)
    writer.add_remove_extra_whitespaces(squeezes)
    texts, scores = zip(*tokenizer["model"]["vocab"], strict=True)
    writer.add_token_scores([*map(float, scores), *[_UNUSED_SCORE] * (size - len(scores))])
    tokens, types = token_table(tokenizer, dict(enumerate(texts)), size)
    types[tokenizer["model"]["unk_id"]] = TokenType.UNKNOWN
    return tokens, types
