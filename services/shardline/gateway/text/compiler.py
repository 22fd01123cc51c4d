"""The program of the gateway's grammar processes. Each writes a grammar and proves it compiles."""

import msgspec
from llguidance import LLMatcher

from shardline.engine.grammar import Vocabulary, build_tokenizer, first_line
from shardline.engine.isolation import nursery
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.grammar import Calls, Lead, Shape, build_grammar

MAX_GRAMMAR_BYTES = 8 << 20  # as written for llguidance


class Order(msgspec.Struct, frozen=True):
    shape: Shape | None
    calls: Calls | None
    lead: Lead

    @property
    def field(self) -> str:
        return self.shape.field if self.shape else "tools"


class Verdict(msgspec.Struct):
    grammar: str = ""
    fault: tuple[str, str] | None = None  # a field and its problem


class _Compiler:
    def __init__(self, setup: bytes) -> None:
        self._tokenizer = build_tokenizer(msgspec.msgpack.decode(setup, type=Vocabulary))

    def __call__(self, call: bytes) -> bytes:
        try:
            verdict = Verdict(self._compile(msgspec.json.decode(call, type=Order)))
        except RequestError as error:
            verdict = Verdict(fault=(error.field, error.problem))
        return msgspec.json.encode(verdict)

    def _compile(self, order: Order) -> str:
        grammar = build_grammar(order.shape, order.calls, order.lead)
        if len(grammar) > MAX_GRAMMAR_BYTES:
            problem = f"its grammar passes the limit of {MAX_GRAMMAR_BYTES} bytes"
            raise RequestError(order.field, problem)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # Some faults show only at the first token.
        if matcher.is_error():
            cause = first_line(matcher).replace("NoExtensionBias", "no text matches it")
            raise RequestError(order.field, f"the grammar does not compile: {cause}")
        return grammar


if __name__ == "__main__":
    nursery.serve(_Compiler)
