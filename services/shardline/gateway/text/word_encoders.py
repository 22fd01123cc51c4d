"""The tokenizer models of BERT and XLM-RoBERTa, which cut each word into tokens without merges."""

import numpy as np
import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, piece_normalizers, pre_tokenizers

from shardline.gateway.text.encoders import SPACE
from shardline.model.checkpoint import Checkpoint

_CONTINUES = "##"
_LONGEST_WORD = 100


def wordpiece_spelling(text: str, kind: int) -> str:
    """A file marks the tokens that start a word, and WordPiece those that do not."""
    if text.startswith(SPACE) and text != SPACE:
        return text[1:]
    return _CONTINUES + text if kind == TokenType.NORMAL else text


def wordpiece_encoder(
    checkpoint: Checkpoint, texts: list[str], unknown: int
) -> tokenizers.Tokenizer:
    ids = {text: token for token, text in enumerate(texts)}
    # Older files do not say whether they are cased, but only a cased one has capitals.
    lowercase = checkpoint.get("tokenizer.ggml.normalizer.lowercase", bool, "A" not in ids)
    encoder = tokenizers.Tokenizer(
        models.WordPiece(ids, unk_token=texts[unknown], max_input_chars_per_word=_LONGEST_WORD)
    )
    encoder.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase,
        strip_accents=checkpoint.get("tokenizer.ggml.normalizer.strip_accents", bool, lowercase),
    )
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return encoder


def unigram_encoder(
    checkpoint: Checkpoint, texts: list[str], types: list[int], unknown: int
) -> tokenizers.Tokenizer:
    scores = checkpoint.array("tokenizer.ggml.scores").tolist()
    rows = list(zip(texts, scores, types, strict=True))
    # A control token scores below its own letters, so that plain text never becomes one.
    lowest = min(score for _, score, kind in rows if kind == TokenType.NORMAL) - 1
    vocabulary = [
        (text, score if kind == TokenType.NORMAL else lowest * len(text))
        for text, score, kind in rows
    ]
    encoder = tokenizers.Tokenizer(models.Unigram(vocabulary, unknown))
    if (key := "tokenizer.ggml.precompiled_charsmap") in checkpoint.metadata:
        encoder.normalizer = _character_map(checkpoint.array(key).tobytes())
    prefixes = checkpoint.get("tokenizer.ggml.add_space_prefix", bool, True)
    squeezes = checkpoint.get("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    encoder.piece_normalizer = piece_normalizers.Metaspace(
        SPACE, "always" if prefixes else "never", "any_unicode" if squeezes else "only_space"
    )
    encoder.pre_tokenizer = pre_tokenizers.Split(SPACE, "merged_with_next")
    return encoder


def _character_map(table: bytes) -> normalizers.Precompiled:
    """It holds a size, a double-array trie of that size, and the texts that its leaves point to.

    The library follows the trie's links unchecked, and would panic in the middle of a request.
    """
    size = int.from_bytes(table[:4], "little")
    units, texts = np.frombuffer(table, "<u4", size // 4, 4), np.frombuffer(table, "u1")[4 + size :]
    is_node = units >> 31 == 0
    children = np.arange(len(units)) ^ (units >> 10 << (units >> 6 & 8))
    if is_node[0] and (children[is_node] | 0xFF).max() < len(units):
        starts = units[children[is_node & (units >> 8 & 1 == 1)]] & 0x7FFFFFFF
        if (starts < len(texts)).all() and (texts[starts] >> 6 != 2).all():  # whole characters
            return normalizers.Precompiled(table)
    raise ValueError("a link of its character map leads nowhere")
