"""A GGUF file's vocabulary: text to ids, and ids to bytes."""

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeGuard

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import AddedToken, set_max_threads

from shardline.gateway.text.checks import Check, carry_on
from shardline.gateway.text.encoders import (
    CHARACTER_BPE,
    SPACE,
    UNIGRAM,
    WORDPIECE,
    bpe_encoder,
    character_encoder,
    read_pre_tokenizer,
    sentencepiece_encoder,
)
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.thought_formats import THOUGHT_FORMATS
from shardline.gateway.text.tool_formats import CALL_TOKENS
from shardline.gateway.text.word_encoders import (
    unigram_encoder,
    wordpiece_encoder,
    wordpiece_spelling,
)
from shardline.model.checkpoint import Checkpoint

Ids = NDArray[np.int32]

_JOINED_TOKENS = 1 << 16  # Joining takes 80 bytes for each.
_SLICE_CHARACTERS = 1 << 16
MAX_UNBROKEN_CHARACTERS = 1 << 19
_SEAM = re.compile(r" (?<=[^\W_] )[^\W_]")  # a space between words, which no token spans
_SEAM_OF_PHRASES = re.compile(r" (?<=[0-9] )[^\W_]")  # where tokens do, none spans a number's end
_LEAD = "\U0010ffff"  # merges with nothing

# By tokenizer model: llama-server's number for it, and the tokens that a file need not name.
_VOCABULARY_TYPES = {"llama": 1, WORDPIECE: 3, UNIGRAM: 4}
_USUAL_TOKENS = {
    "llama": {"bos": 1, "eos": 2},
    WORDPIECE: {"unknown": 100, "bos": 101, "eos": 102},
    UNIGRAM: {"bos": 0, "eos": 2, "unknown": 3},
}
# A file names at most one token of each kind, but a model may end its turn with any of these.
END_KINDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
END_TEXTS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>", "[e~["),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|fim_pad|>", "<|repo_name|>", "<reponame>", "<|file_sep|>", "<fim_pad>"),
)
# These end a turn only where they are control tokens: Qwen has "</s>" as an ordinary word.
END_CONTROL_TEXTS = ("</s>", "<eos>", "<|eot|>", "[EOT]", "[EOS]", "<|ifm|im_end|>")
# The reply parser and grammars read these as text, even in files that type them as control.
MARKUP = frozenset(CALL_TOKENS).union(*(each.tags for each, _ in THOUGHT_FORMATS)) - {""}
# The special tokens of models with such a name take the white space after them, but for these.
_STRIPPING_NAME = re.compile("phi-?3", re.IGNORECASE)
_NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def _byte_table() -> dict[int, int]:
    """From byte-level BPE's characters to those that `surrogateescape` encodes as their bytes."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spelled = {byte: byte for byte in printable} | dict(enumerate(others, start=256))
    return {char: byte if byte < 128 else 0xDC00 + byte for char, byte in spelled.items()}


_BYTE_TABLE = _byte_table()
_HIDDEN_TYPES = frozenset((TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED))
_MATCHED_TYPES = frozenset((TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED))


class Tokenizer:
    """Immutable once built, so threads may share it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            self._load(checkpoint)
        except (ValueError, IndexError) as error:
            raise checkpoint.error(f"the vocabulary is damaged: {error}") from error

    def _load(self, checkpoint: Checkpoint) -> None:
        pre = read_pre_tokenizer(checkpoint)
        texts = checkpoint.strings("tokenizer.ggml.tokens")
        types: list[int] = checkpoint.array("tokenizer.ggml.token_type").tolist()
        if len(types) != len(texts):
            raise ValueError(f"it has {len(texts)} tokens but {len(types)} token types")
        ids = {text: token for token, text in enumerate(texts)}
        model = self._model = checkpoint.get("tokenizer.ggml.model", str)
        has_merges, of_encoder = model == CHARACTER_BPE, model in (WORDPIECE, UNIGRAM)
        self.is_sentencepiece = model in ("llama", UNIGRAM)
        self.vocabulary_type = _VOCABULARY_TYPES.get(model, 2)
        self._seam = _SEAM_OF_PHRASES if pre and pre.spans_spaces else _SEAM

        named = _USUAL_TOKENS.get(model, {}) | _named_tokens(checkpoint, len(texts))
        if model == WORDPIECE:  # Older files know [CLS] and [SEP] only by these names.
            named["bos"] = named.get("cls", named["bos"])
            named["eos"] = named.get("seperator", named["eos"])
        if of_encoder:
            for kind in _USUAL_TOKENS[model]:
                types[named[kind]] = TokenType.CONTROL
        self.bos = named.get("bos")
        self.eos = named.get("eos")
        self.add_bos = checkpoint.get("tokenizer.ggml.add_bos_token", bool, not pre or pre.add_bos)
        self.add_bos |= has_merges  # Early files say otherwise, and the model fails without it.
        self.add_eos = checkpoint.get("tokenizer.ggml.add_eos_token", bool, of_encoder)
        if model == WORDPIECE:  # The same holds for these.
            self.add_bos = self.add_eos = True

        separators = _separators(ids) - {self.eos}
        ends = [ids[text] for text in END_TEXTS + (pre.end_texts if pre else ()) if text in ids]
        for token in ends:
            types[token] = TokenType.CONTROL
        ends += [ids[t] for t in END_CONTROL_TEXTS if t in ids and types[ids[t]] in _HIDDEN_TYPES]
        ends += [named[kind] for kind in END_KINDS if kind in named]
        self.end_tokens = sorted(set(ends) - separators)
        if not self.end_tokens:
            raise ValueError("it has no token that ends a reply")

        # Every token's bytes. Control tokens are spelled out here, and left out of replies.
        piece = _sentencepiece_bytes if pre is None else _bpe_bytes
        piece = _wordpiece_bytes if model == WORDPIECE else piece
        self.pieces = list(map(piece, texts, types))
        self.control_tokens = frozenset(
            token
            for token, kind in enumerate(types)
            if kind in _HIDDEN_TYPES and texts[token] not in MARKUP
        ).union(self.end_tokens)
        self._ids = np.arange(len(texts)).astype(object)
        self.markup_tokens = {text: ids[text] for text in MARKUP if text in ids}
        self.suppressed = _suppressed_tokens(checkpoint, len(texts))  # never to be generated

        if has_merges:
            encoder = character_encoder(ids, checkpoint.strings("tokenizer.ggml.merges"))
        elif model == WORDPIECE:
            texts = list(map(wordpiece_spelling, texts, types))
            encoder = wordpiece_encoder(checkpoint, texts, named["unknown"])
        elif model == UNIGRAM:
            encoder = unigram_encoder(checkpoint, texts, types, named["unknown"])
        elif pre is None:
            scores = checkpoint.array("tokenizer.ggml.scores").tolist()
            space_prefix = checkpoint.get("tokenizer.ggml.add_space_prefix", bool, True)
            encoder = sentencepiece_encoder(ids, scores, space_prefix)
        else:
            # A byte without a token is left out, but still keeps its neighbours from merging.
            # So it gets an id past the vocabulary, which `encode` drops.
            missing = [text for text in map(chr, _BYTE_TABLE) if text not in ids]
            ids |= {text: token for token, text in enumerate(missing, len(texts))}
            encoder = bpe_encoder(ids, checkpoint.strings("tokenizer.ggml.merges"), pre)
        strips = bool(_STRIPPING_NAME.search(checkpoint.get("general.name", str, "")))
        encoder.add_tokens(
            [
                AddedToken(
                    text,
                    special=kind != TokenType.USER_DEFINED,
                    normalized=model == WORDPIECE and kind == TokenType.USER_DEFINED,
                    rstrip=strips and text not in _NEVER_STRIPPING,
                )
                for text, kind in zip(texts, types, strict=True)
                if kind in _MATCHED_TYPES and text
            ]
        )
        self._encoder = encoder.compile()
        set_max_threads(1)  # A long text must not take the cores of CPU stages.

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, text: str, parse_special: bool = True, check: Check = carry_on) -> Ids:
        """The text's ids, without BOS. An array, as a list of millions would hold the GIL.

        The encoder takes up to 56 bytes for each byte, so a long text goes through it in slices.
        """
        slices = _slices(text, self._seam)
        runs = [self._encode(next(slices), parse_special)]
        for part in slices:
            check()
            # SentencePiece would put a space in front, so give it something else to lead.
            lead = _LEAD if self.is_sentencepiece else ""
            skipped = len(self._encode(lead, parse_special))
            runs.append(self._encode(lead + part, parse_special)[skipped:])
        return np.concatenate(runs) if runs[1:] else runs[0]

    def _encode(self, text: str, parse_special: bool) -> Ids:
        encoding = self._encoder.encode(text, encode_special_tokens=not parse_special)
        tokens = np.from_dlpack(encoding.ids_dlpack)
        return np.asarray(tokens[tokens < len(self)], np.int32)

    def encode_mixed(
        self,
        items: Sequence[str | int],
        field: str,
        parse_special: bool = True,
        check: Check = carry_on,
    ) -> Ids:
        """The ids of a request's `field`, which holds texts and ids."""
        if are_ids(items):
            tokens = np.frombuffer(array("I", items), np.int32)
            self.check(tokens.max(), field)
            return tokens
        runs: list[Ids] = []
        for kind, run in groupby(items, type):
            if kind is str:
                for text in run:
                    check()
                    runs.append(self.encode(str(text), parse_special, check))
            else:
                runs.append(np.fromiter(run, np.int32))
                self.check(runs[-1].max(), field)
        return runs[0] if len(runs) == 1 else np.concatenate([np.empty(0, np.int32), *runs])

    def as_list(self, tokens: Ids) -> list[int]:
        """All lists share one object for each id, which takes a fifth of the memory."""
        return self._ids[tokens].tolist()  # type: ignore[no-any-return]

    def check(self, token: int, field: str) -> None:
        if token >= len(self):
            raise RequestError(field, f"token {token} is outside the vocabulary of {len(self)}")

    def add_special(self, tokens: Ids, eos: bool) -> Ids:
        """Add the BOS, and with `eos` the EOS, that the file asks for and `tokens` lacks."""
        if self.add_bos and self.bos is not None and self.bos not in tokens[:1]:
            tokens = np.concatenate([[self.bos], tokens], dtype=np.int32)
        if eos and self.add_eos and self.eos is not None and self.eos not in tokens[-1:]:
            tokens = np.concatenate([tokens, [self.eos]], dtype=np.int32)
        return tokens

    def pair(self, query: Ids, document: Ids) -> tuple[Ids, Ids]:
        """A cross-encoder's input and the type of each token, from two results of `encode`.

        BERT has [CLS] query [SEP] document [SEP], with type 1 after the first [SEP]. RoBERTa and
        its relatives have <s> query </s> </s> document </s>, all of type 0.
        """
        start, end = (
            np.array([] if token is None else [token], np.int32) for token in (self.bos, self.eos)
        )
        is_bert = self._model == WORDPIECE
        first = np.concatenate([start, query, end])
        second = np.concatenate([document, end] if is_bert else [end, document, end])
        types = np.repeat(np.array([0, is_bert], np.int32), [len(first), len(second)])
        return np.concatenate([first, second]), types

    def decode(self, tokens: list[int]) -> str:
        """The text with control tokens spelled out, and U+FFFD for invalid UTF-8."""
        data = bytearray()
        for start in range(0, len(tokens), _JOINED_TOKENS):
            data += b"".join([self.pieces[each] for each in tokens[start : start + _JOINED_TOKENS]])
        return data.decode(errors="replace")

    def spell(self, token: int | None) -> str:
        return "" if token is None else self.decode([token])


def are_ids(items: Sequence[Any]) -> TypeGuard[list[int]]:
    """Whether it is a list of at least one id and nothing else. A sum is the quickest test."""
    try:
        sum(items)
    except TypeError:
        return False
    return bool(items) and isinstance(items, list)


def special_texts(checkpoint: Checkpoint) -> set[str]:
    """Those that `encode` makes one token of, found without the time that a tokenizer takes."""
    types = checkpoint.array("tokenizer.ggml.token_type").tolist()
    tokens = zip(checkpoint.strings("tokenizer.ggml.tokens"), types, strict=False)
    return {text for text, kind in tokens if kind in _MATCHED_TYPES}


def _slices(text: str, seams: re.Pattern[str]) -> Iterator[str]:
    start = 0
    while True:
        earliest = start + _SLICE_CHARACTERS
        seam = seams.search(text, earliest, earliest + MAX_UNBROKEN_CHARACTERS)
        end = seam.start() if seam else earliest + MAX_UNBROKEN_CHARACTERS
        yield text[start:end]
        if end >= len(text):
            return
        start = end


def _named_tokens(checkpoint: Checkpoint, size: int) -> dict[str, int]:
    named = {
        kind: checkpoint.get(f"tokenizer.ggml.{kind}_token_id", int, -1)
        for kind in ("bos", "unknown", "cls", "seperator", *END_KINDS)
    }
    return {kind: token for kind, token in named.items() if 0 <= token < size}


def _separators(ids: dict[str, int]) -> set[int]:
    """Where a reply is a series of messages, these end one of them, and not the reply."""
    return {
        ids[each.close]
        for each, _ in THOUGHT_FORMATS
        if each.headers and all(tag in ids for tag in each.tags if tag)
    }


def _suppressed_tokens(checkpoint: Checkpoint, size: int) -> list[int]:
    key = "tokenizer.ggml.suppress_tokens"
    listed = checkpoint.array(key).tolist() if key in checkpoint.metadata else []
    return [int(token) for token in listed if 0 <= token < size]


def _bpe_bytes(text: str, kind: int) -> bytes:
    if kind in _MATCHED_TYPES:
        return text.encode()
    return text.translate(_BYTE_TABLE).encode(errors="surrogateescape")


def _wordpiece_bytes(text: str, kind: int) -> bytes:
    return text.replace(SPACE, " ", 1).encode()


def _sentencepiece_bytes(text: str, kind: int) -> bytes:
    if kind == TokenType.BYTE:
        return bytes.fromhex(text[3:5])  # "<0x0A>"
    return (text if kind in _MATCHED_TYPES else text.replace(SPACE, " ")).encode()
