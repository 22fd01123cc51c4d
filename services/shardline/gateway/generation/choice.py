"""One reply as it grows: tokens become text, the text is cut at stop strings and parsed."""

import codecs
import secrets
import time
from array import array
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from msgspec.structs import replace

from shardline.engine.request import Request, Update
from shardline.gateway.generation.lines import LineStops
from shardline.gateway.generation.logprobs import Logprobs
from shardline.gateway.generation.prepare import Task
from shardline.gateway.text.parsing.reply import ReplyParser
from shardline.gateway.text.parsing.stops import StopStrings
from shardline.gateway.text.tokenizer import Tokenizer

BlockKind = Literal["content", "reasoning", "call"]
# "end" is the model's own, "word" a stop string, and "calls" an end after tool calls.
Finish = Literal["end", "word", "length", "calls"]

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_NO_LOGPROBS = Logprobs()
_NO_EMBEDDING = np.empty(0, np.float32)
_TOKEN_BYTES = 8  # here and in its stream
_BLOCK_BYTES = 256


@dataclass(slots=True, eq=False)
class Block:
    """A run of content or of thinking, or one tool call, whose text is its arguments."""

    kind: BlockKind
    name: str = ""
    id: str = ""
    number: int = 0  # among the calls
    data: bytearray = field(default_factory=bytearray)  # the text, in less memory than its parts
    places: range = range(0)  # of the tokens that wrote it, if the job asks for them

    @property
    def text(self) -> str:
        return self.data.decode()


@dataclass(slots=True)
class Delta:
    """What one update added to a choice. A call's first text is empty."""

    choice: "Choice"
    texts: list[tuple[Block, str]]
    tokens: list[int]
    logprobs: Logprobs
    is_first: bool
    finish: Finish | None


class Choice:
    def __init__(self, index: int, task: Task, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = task.request
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.tokens = array("i")
        self.logprobs = _NO_LOGPROBS if self.request.num_logprobs is None else Logprobs()
        self.prompt_logprobs = _NO_LOGPROBS  # for all but the first token
        self.embedding = _NO_EMBEDDING
        self.size = 0  # of the above, in bytes
        self.finish: Finish | None = None
        self.error: str | None = None  # why it ended without a finish
        self.blames_grammar = False
        self.grammar_field = task.grammar_field
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.drafted = self.accepted = 0
        self.imposed = False
        self.queue_seconds = 0.0
        # Of the monotonic clock. The last two stay 0 until the first token.
        self.submitted_at = self.first_at = self.last_at = 0.0

        self._tokenizer = tokenizer
        self._decoder = _Utf8Decoder("replace")
        limits = task.line_limits
        self._stops = LineStops(task.stops, limits) if limits else StopStrings(task.stops)
        self._places_tokens = task.place_tokens
        self._parser = ReplyParser(task.markup)
        self._budget = task.budget
        self.first_request = self.end_thought() if self.is_over_budget else self.request

    @property
    def stop_word(self) -> str | None:
        return self._stops.matched if self.finish == "word" else None

    @property
    def weight(self) -> int:
        """About how many numbers a whole reply has to write for it."""
        scores = self.logprobs.num_numbers + self.prompt_logprobs.num_numbers
        return scores + len(self.embedding) + (len(self.request.prompt) + len(self.tokens)) // 16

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
        prompt = self.request.prompt + self.tokens.tolist() + budget.ending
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
            self._keep_prompt_results(update)
        self.error = update.error if update.finish == "error" else None
        self.blames_grammar = update.blames_grammar
        self.drafted += update.drafted
        self.accepted += update.accepted
        self.imposed |= update.imposed
        is_first = not self.first_at
        if not update.tokens and (not update.finish or (is_first and update.finish == "error")):
            return None
        self.last_at = time.monotonic()
        if is_first:
            self.first_at = self.last_at

        texts: list[tuple[Block, str]] = []
        if self._places_tokens:
            tokens = self._read_singly(update.tokens, texts)
        else:
            tokens = update.tokens[: self._read(update.tokens)]
            self.tokens.fromlist(tokens)
        self.size += _TOKEN_BYTES * len(tokens)
        logprobs = _NO_LOGPROBS
        if rows := update.logprobs[: len(tokens)]:
            logprobs = Logprobs(rows)
            self.logprobs.extend(rows)
            self.size += logprobs.size
        finish: Finish | None = None
        if self._stops.matched or self._parser.is_complete:
            finish = "end"
        elif update.finish in ("stop", "length") and len(tokens) == len(update.tokens):
            finish = "end" if update.finish == "stop" else "length"
        if finish or self.error is not None:
            self._parser.feed(self._held_text(), last=True)
        texts += self._take_texts()
        if finish and self._stops.matched:
            is_at_limit = isinstance(self._stops, LineStops) and self._stops.is_at_limit
            finish = "length" if is_at_limit else "word"
        elif finish == "end" and self.calls:
            finish = "calls"
        self.finish = finish
        return Delta(self, texts, tokens, logprobs, is_first, finish)

    def _keep_prompt_results(self, update: Update) -> None:
        if update.prompt_logprobs:
            self.prompt_logprobs = Logprobs(update.prompt_logprobs)
            self.size += self.prompt_logprobs.size
        if update.embedding:
            self.embedding = np.frombuffer(update.embedding, np.float32)
            self.size += len(update.embedding)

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

    def _read_singly(self, tokens: list[int], texts: list[tuple[Block, str]]) -> list[int]:
        """Like `_read`, but takes the texts after each token. Returns the tokens that count."""
        for count, token in enumerate(tokens, 1):
            self._read([token])
            self.tokens.append(token)
            texts += self._take_texts()
            if self._stops.matched or self._parser.is_complete or self.is_over_budget:
                return tokens[:count]
        return tokens

    def _place(self, block: Block, size: int) -> None:
        """The block has grown by `size` bytes, which came from the latest tokens."""
        pieces, hidden = self._tokenizer.pieces, self._tokenizer.control_tokens
        end = len(self.tokens)
        while end and self.tokens[end - 1] in hidden:
            end -= 1
        start = block.places.start if block.places else end
        while not block.places and start and size > 0:
            start -= 1
            size -= len(pieces[self.tokens[start]])
        block.places = range(start, end)

    def _held_text(self) -> str:
        """What was waiting for the rest of a character or of a stop string."""
        if self._stops.matched:
            return ""
        return self._stops.feed(self._decoder.decode(b"", final=True)) + self._stops.flush()

    def _take_texts(self) -> list[tuple[Block, str]]:
        texts, blocks = [], self.blocks
        for kind, text in self._parser.take():
            if kind == "call":
                blocks.append(Block("call", text, f"call_{secrets.token_hex(12)}", len(self.calls)))
                self.calls.append(blocks[-1])
                self.size += 2 * _BLOCK_BYTES + len(text)  # Content may stand between any two.
                text = ""
            elif kind != "arguments" and (not blocks or blocks[-1].kind != kind):
                blocks.append(Block(kind))
            data = text.encode()
            blocks[-1].data += data
            self.size += len(data)
            if self._places_tokens:
                self._place(blocks[-1], len(data))
            texts.append((blocks[-1], text))
        return texts
