"""Token masks from llguidance, computed off the engine's thread so that no step waits for one."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import llguidance

from shardline.engine.messages import Mask
from shardline.engine.request import Constraint

# A line that every grammar needs. It lets the model spell forced text with tokens of its choice,
# as llama.cpp does, where llguidance would ask the tokenizer for one spelling.
NO_FORCING = '%llguidance {"no_forcing": true}'

_THREADS = 4  # llguidance releases the GIL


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


class _Matcher:
    """One request's place in its grammar."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, id: int, constraint: Constraint) -> None:
        self._tokenizer = tokenizer
        self._id = id
        self._grammar = constraint.grammar
        self._awaited = constraint.after_token
        self._matcher: llguidance.LLMatcher | None = None

    def advance(self, tokens: list[int]) -> Mask:
        if self._matcher is None:
            self._matcher = llguidance.LLMatcher(self._tokenizer, self._grammar, log_level=0)
        if self._awaited is not None:
            if self._awaited not in tokens:
                return Mask(self._id)
            tokens, self._awaited = tokens[tokens.index(self._awaited) + 1 :], None
        self._matcher.consume_tokens(tokens)
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            # Later lines quote the reply, which must stay out of logs.
            cause = self._matcher.get_error().partition("\n")[0]
            return Mask(self._id, error=f"The grammar failed: {cause}")
        return Mask(self._id, bits, complete=self._matcher.is_stopped())


class Grammars:
    """Each call to `begin` or `advance` leads to one call of `deliver`, from another thread."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, deliver: Callable[[Mask], None]) -> None:
        self._tokenizer = tokenizer
        self._deliver = deliver
        self._matchers: dict[int, _Matcher] = {}
        # Compiling can take a second, and must not hold up the masks of running requests.
        self._compilers = ThreadPoolExecutor(_THREADS, "grammar")
        self._maskers = ThreadPoolExecutor(_THREADS, "mask")

    def begin(self, id: int, constraint: Constraint, emitted: list[int]) -> None:
        self._matchers[id] = _Matcher(self._tokenizer, id, constraint)
        self._submit(self._compilers, id, emitted)

    def advance(self, id: int, token: int) -> None:
        self._submit(self._maskers, id, [token])

    def drop(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._matchers.pop(id, None)

    def close(self) -> None:
        for pool in (self._compilers, self._maskers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _submit(self, pool: ThreadPoolExecutor, id: int, tokens: list[int]) -> None:
        pool.submit(self._matchers[id].advance, tokens).add_done_callback(partial(self._done, id))

    def _done(self, id: int, future: Future[Mask]) -> None:
        if not future.cancelled():
            error = future.exception()
            self._deliver(
                Mask(id, error=f"The grammar failed: {error}") if error else future.result()
            )
