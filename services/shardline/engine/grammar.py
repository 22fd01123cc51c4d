"""What the gateway and the engines share about llguidance."""

from dataclasses import dataclass

import llguidance

# A line that every grammar needs. It lets the model spell forced text with tokens of its choice,
# as llama.cpp does, where llguidance would ask the tokenizer for one spelling.
NO_FORCING = '%llguidance {"no_forcing": true}'

COMPILE_SECONDS = 3.0  # of CPU time


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[bytes]  # every token's bytes, with control tokens spelled out
    control_tokens: frozenset[int]
    end_tokens: list[int]


class _PiecesOnly:
    """The shape that llguidance expects of a tokenizer. With `NO_FORCING`, it never encodes."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.end_tokens[0]
        self.tokens = vocabulary.pieces
        self.special_token_ids = sorted(vocabulary.control_tokens)

    def __call__(self, text: bytes) -> list[int]:
        return []


def build_tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    wrapper = llguidance.TokenizerWrapper(_PiecesOnly(vocabulary))
    return llguidance.LLTokenizer(wrapper, eos_token=vocabulary.end_tokens)


def first_line(matcher: llguidance.LLMatcher) -> str:
    """Of its error. Later lines quote the reply, which must stay out of logs."""
    return matcher.get_error().partition("\n")[0][:500]
