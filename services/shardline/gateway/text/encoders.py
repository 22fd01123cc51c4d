"""The two tokenizer models of GGUF files, rebuilt as pipelines of the `tokenizers` library."""

from dataclasses import dataclass

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from shardline.model.checkpoint import Checkpoint

SPACE = "▁"  # how SentencePiece spells a space


@dataclass(frozen=True)
class PreTokenizer:
    """How byte-level BPE cuts text into words before it merges."""

    patterns: tuple[str, ...]  # each cuts the words of the one before
    whole_words: bool = False  # whether a word that is a token is taken without merging
    add_bos: bool = False  # for files that do not say


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_WORD_WITH_MARKS = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_WITHOUT_MARKS = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join((_CONTRACTION, _WORD, r"\p{N}{1,3}", _SYMBOLS, _SPACES))
_QWEN2 = "|".join((_CONTRACTION, _WORD, r"\p{N}", _SYMBOLS, _SPACES))
_QWEN35 = "|".join((_CONTRACTION, _WORD_WITH_MARKS, r"\p{N}", _SYMBOLS_WITHOUT_MARKS, _SPACES))

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe": PreTokenizer((_LLAMA3,), whole_words=True, add_bos=True),
    "glm4": PreTokenizer((_LLAMA3,), whole_words=True),
    "qwen2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
}
# Other names under which converters write the same rules.
PRE_TOKENIZERS |= {
    "llama3": PRE_TOKENIZERS["llama-bpe"],
    "deepseek-r1-qwen": PRE_TOKENIZERS["qwen2"],
}


def read_pre_tokenizer(checkpoint: Checkpoint) -> PreTokenizer | None:
    """The file's BPE rules, or None for SentencePiece. Anything else is refused."""
    model = checkpoint.get("tokenizer.ggml.model", str, "")
    if model == "llama":
        return None
    if model != "gpt2":
        raise checkpoint.error(
            f"the tokenizer model {model!r} is not supported; "
            "Shardline has 'gpt2' (BPE) and 'llama' (SentencePiece)"
        )
    name = checkpoint.get("tokenizer.ggml.pre", str, "")
    if name not in PRE_TOKENIZERS:
        cause = f"the pre-tokenizer {name!r} is unknown" if name else "it names no pre-tokenizer"
        raise checkpoint.error(
            f"{cause}, and a guess would split text wrongly; "
            f"Shardline has {', '.join(PRE_TOKENIZERS)}"
        )
    return PRE_TOKENIZERS[name]


def bpe_encoder(ids: dict[str, int], merges: list[str], pre: PreTokenizer) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    model = models.BPE(ids, pairs, ignore_merges=pre.whole_words, byte_level=True)
    encoder = tokenizers.Tokenizer(model)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern)) for pattern in pre.patterns]
    )
    return encoder


def sentencepiece_encoder(
    ids: dict[str, int], scores: list[float], space_prefix: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the pair that makes the best-scored token, which ranks BPE's merges."""
    pairs = [
        (text[:cut], text[cut:])
        for text in sorted(ids, key=lambda text: -scores[ids[text]])
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    encoder = tokenizers.Tokenizer(models.BPE(ids, pairs, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE)] if space_prefix else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    return encoder
