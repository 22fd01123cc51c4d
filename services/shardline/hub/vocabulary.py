"""Translates a repository's tokenizer.json into GGUF metadata.

A tokenizer that GGUF has no name for raises ValueError, since a guess would split text wrongly.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from shardline.hub.source import ADVICE

Json = Mapping[str, Any]

_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# GGUF's name for each sequence of steps, as `_step` spells them.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA3_SPLIT, "bytes"): "llama-bpe",
    (_LLAMA3_SPLIT.replace("{1,3}", ""), "bytes"): "qwen2",
}
_UNMERGED_SCORE = -1e9


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise ValueError(f"its tokenizer is {model['type']}, not BPE.")
    sentencepiece = bool(model.get("byte_fallback"))
    texts = {token: text for text, token in model["vocab"].items()}
    tokens, types = token_table(tokenizer, texts, size, sentencepiece)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores(_scores(tokens, model["merges"]))
        writer.add_add_space_prefix(_prepends_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def token_table(
    tokenizer: Json, texts: Mapping[int, str], size: int, sentencepiece: bool = False
) -> tuple[list[str], list[TokenType]]:
    """The model's `texts` by id, the added tokens, and padding up to `size`."""
    known = {}
    for token, text in texts.items():
        is_byte = sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        known[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        if sentencepiece and added["content"] == tokenizer["model"].get("unk_token"):
            kind = TokenType.UNKNOWN
        known[added["id"]] = added["content"], kind
    if max(known) >= size:
        raise ValueError(f"its tokenizer has the id {max(known)}, but the model has {size} tokens.")
    rows = [known.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _scores(tokens: list[str], merges: list[str | list[str]]) -> list[float]:
    """SentencePiece joins the pair of highest score first, and merges are listed in that order."""
    scores: dict[str, float] = {}
    for rank, merge in enumerate(merges):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        scores.setdefault("".join(pair), -float(rank))
    return [scores.get(text, _UNMERGED_SCORE) for text in tokens]


def _prepends_space(tokenizer: Json) -> bool:
    return any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps_of(tokenizer["normalizer"]) + steps_of(tokenizer["pre_tokenizer"])
    )


def _pre_tokenizer(tokenizer: Json) -> str:
    steps = tuple(map(_step, steps_of(tokenizer["pre_tokenizer"])))
    if steps not in _PRE_TOKENIZERS:
        raise ValueError(f"its pre-tokenizer is unknown. {ADVICE}")
    return _PRE_TOKENIZERS[steps]


def steps_of(part: Json | None) -> list[Json]:
    if part is None:
        return []
    return part.get("pretokenizers") or part.get("normalizers") or [part]


def _step(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"
