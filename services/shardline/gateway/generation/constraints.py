"""Which grammar a job gets, and the proof that it compiles before any engine sees it."""

from llguidance import LLMatcher

from shardline.engine.grammar import Vocabulary, build_tokenizer
from shardline.engine.request import Constraint
from shardline.gateway.text.chat import Chat
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.grammar import Calls, Shape, build_grammar
from shardline.gateway.text.model import TextModel
from shardline.gateway.text.template import THINK_CLOSE, Thinking


class Constraints:
    def __init__(self, text: TextModel) -> None:
        tokenizer = text.tokenizer
        self._tool_format = text.template.tool_format
        self._thought_end = tokenizer.markup_tokens.get(THINK_CLOSE)
        self._tokenizer = build_tokenizer(
            Vocabulary(tokenizer.pieces, tokenizer.control_tokens, tokenizer.end_tokens)
        )

    def build(
        self, shape: Shape | None, chat: Chat | None, thinking: Thinking
    ) -> Constraint | None:
        calls = None
        if chat and chat.tool_choice.mode == "required":
            shape, calls = None, self._calls(chat)
        elif chat and shape and chat.tools and chat.tool_choice.mode == "auto":
            calls = self._calls(chat)
        if shape is None and calls is None:
            return None
        # A thought that is known to be open runs without masks, up to the token that closes it.
        after_token = self._thought_end if thinking == "open" else None
        grammar = build_grammar(shape, calls, thinking if after_token is None else "closed")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # Some faults show only at the first token.
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:500]
            cause = cause.replace("NoExtensionBias", "no text matches it")
            field = shape.field if shape else "tools"
            raise RequestError(field, f"the grammar does not compile: {cause}")
        return Constraint(grammar, after_token)

    def _calls(self, chat: Chat) -> Calls:
        choice = chat.tool_choice
        tools = [tool for tool in chat.tools if choice.name in (None, tool.name)]
        if not tools:
            missing = f"no tool is named {choice.name!r}" if choice.name else "there are no tools"
            raise RequestError("tool_choice", missing)
        return Calls(tools, self._tool_format, choice.parallel and choice.name is None)
