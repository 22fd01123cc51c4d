"""The tokenizer models of GGUF files, rebuilt as pipelines of the `tokenizers` library."""

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from shardline.gateway.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from shardline.model.checkpoint import Checkpoint

SPACE = "▁"  # how SentencePiece spells a space
CHARACTER_BPE = "gemma4"  # the model with SentencePiece's spelling, but a list of merges
WORDPIECE, UNIGRAM = "bert", "t5"


def read_pre_tokenizer(checkpoint: Checkpoint) -> PreTokenizer | None:
    """The file's BPE rules, or None if it works on characters. Anything else is refused."""
    model = checkpoint.get("tokenizer.ggml.model", str, "")
    if model in ("llama", CHARACTER_BPE, WORDPIECE, UNIGRAM):
        return None
    if model != "gpt2":
        raise checkpoint.error(
            f"the tokenizer model {model!r} is not supported; Shardline has 'gpt2' (BPE), "
            "'gemma4' (BPE on characters), 'llama' (SentencePiece), 'bert' (WordPiece) "
            "and 't5' (Unigram)"
        )
    name = checkpoint.get("tokenizer.ggml.pre", str, "")
    if name not in PRE_TOKENIZERS:
        cause = f"the pre-tokenizer {name!r} is unknown" if name else "it names no pre-tokenizer"
        raise checkpoint.error(f"{cause}, and a guess would split text wrongly")
    return PRE_TOKENIZERS[name]


def bpe_encoder(ids: dict[str, int], merges: list[str], pre: PreTokenizer) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    model = models.BPE(ids, pairs, ignore_merges=pre.whole_words, byte_level=True)
    encoder = tokenizers.Tokenizer(model)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(pattern)) for pattern in pre.patterns]
    )
    return encoder


def character_encoder(ids: dict[str, int], merges: list[str]) -> tokenizers.Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    encoder = tokenizers.Tokenizer(models.BPE(ids, pairs, byte_fallback=True))
    encoder.normalizer = normalizers.Replace(" ", SPACE)
    encoder.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\n+"))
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
