"""One reply as it grows: tokens become text, the text is cut at stop strings and parsed."""

import codecs
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from shardline.engine.request import Request, TokenLogprobs, Update
from shardline.gateway.generation.prepare import Task
from shardline.gateway.text.parsing.markers import StopStrings
from shardline.gateway.text.parsing.reply import ReplyParser
from shardline.gateway.text.tokenizer import Tokenizer

BlockKind = Literal["content", "reasoning", "call"]
# "end" is the model's own, "word" a stop string, and "calls" an end after tool calls.
Finish = Literal["end", "word", "length", "calls"]

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True, eq=False)
class Block:
    """A run of content or of thinking, or one tool call, whose text is its arguments."""

    kind: BlockKind
    name: str = ""
    id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(slots=True)
class Delta:
    """What one update added to a choice. A call's first text is empty."""

    choice: "Choice"
    texts: list[tuple[Block, str]]
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    is_first: bool
    finish: Finish | None

    @property
    def num_numbers(self) -> int:
        """About how many log-probabilities and embedding values there are to write."""
        choice = self.choice
        if choice.request.num_logprobs is None:
            return len(choice.embedding or ())
        rows = len(self.logprobs) + self.is_first * len(choice.prompt_logprobs)
        return rows * (choice.request.num_logprobs + 1)


class Choice:
    def __init__(self, index: int, task: Task, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = task.request
        self.blocks: list[Block] = []
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []  # for all but the first token
        self.embedding: list[float] | None = None
        self.finish: Finish | None = None
        self.error: str | None = None  # why it ended without a finish
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.queue_seconds = 0.0
        # Of the monotonic clock. The last two stay 0 until the first token.
        self.submitted_at = time.monotonic()
        self.first_at = self.last_at = 0.0

        self._tokenizer = tokenizer
        self._decoder = _Utf8Decoder("replace")
        self._stops = StopStrings(task.stop)
        self._parser = ReplyParser(task.markup)
        self._budget = task.budget

    @property
    def stop_word(self) -> str | None:
        return self._stops.matched

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def text(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def is_over_budget(self) -> bool:
        if self._budget is None or self.finish or self.error is not None:
            return False
        return self._parser.is_thinking and self.reasoning_tokens >= self._budget.tokens

    def end_thought(self) -> Request:
        """Close the thought for the model, and return the request that goes on from there."""
        assert self._budget is not None
        budget, self._budget = self._budget, None
        self._parser.feed(self._held_text() + self._tokenizer.decode(budget.ending))
        prompt = self.request.prompt + self.tokens + budget.ending
        left = min(self.request.max_tokens - len(self.tokens), budget.context - len(prompt))
        if left <= 0:
            return replace(self.request, max_tokens=0, constraint=None)
        return replace(self.request, prompt=prompt, max_tokens=left, constraint=budget.constraint)

    def advance(self, update: Update) -> Delta | None:
        """Take in an update. There is no event before the first token."""
        if not self.first_at:
            cached = update.cached_tokens or self.cached_tokens
            self.cached_tokens = min(cached, len(self.request.prompt))  # `end_thought` adds some
            self.queue_seconds = update.queue_seconds or self.queue_seconds
            self.prompt_logprobs += update.prompt_logprobs
            self.embedding = update.embedding or self.embedding
        self.error = update.error if update.finish == "error" else None
        is_first = not self.first_at
        if not update.tokens and (not update.finish or (is_first and update.finish == "error")):
            return None
        self.last_at = time.monotonic()
        if is_first:
            self.first_at = self.last_at

        tokens = update.tokens[: self._read(update.tokens)]
        logprobs = update.logprobs[: len(tokens)]
        self.tokens += tokens
        self.logprobs += logprobs
        finish: Finish | None = None
        if self._stops.matched or self._parser.is_complete:
            finish = "end"
        elif update.finish in ("stop", "length") and len(tokens) == len(update.tokens):
            finish = "end" if update.finish == "stop" else "length"
        if finish or self.error is not None:
            self._parser.feed(self._held_text(), last=True)
        texts = self._take_texts()
        if finish and self._stops.matched:
            finish = "word"
        elif finish == "end" and self.calls:
            finish = "calls"
        self.finish = finish
        return Delta(self, texts, tokens, logprobs, is_first, finish)

    def _read(self, tokens: list[int]) -> int:
        """Parse tokens until one ends the reply or its budget, and return how many count."""
        pieces, hidden = self._tokenizer.pieces, self._tokenizer.control_tokens
        parser, stops = self._parser, self._stops
        for count, token in enumerate(tokens, 1):
            self.reasoning_tokens += parser.is_thinking
            if token not in hidden:
                parser.feed(stops.feed(self._decoder.decode(pieces[token])))
            if stops.matched or parser.is_complete or self.is_over_budget:
                return count
        return len(tokens)

    def _held_text(self) -> str:
        """What was waiting for the rest of a character or of a stop string."""
        if self._stops.matched:
            return ""
        return self._stops.feed(self._decoder.decode(b"", final=True)) + self._stops.flush()

    def _take_texts(self) -> list[tuple[Block, str]]:
        texts, blocks = [], self.blocks
        for kind, text in self._parser.take():
            if kind == "call":
                blocks.append(Block("call", text, f"call_{secrets.token_hex(12)}"))
                text = ""
            elif kind != "arguments" and (not blocks or blocks[-1].kind != kind):
                blocks.append(Block(kind))
            blocks[-1].parts.append(text)
            texts.append((blocks[-1], text))
        return texts
