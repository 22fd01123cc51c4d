"""OpenAI's text completions, with the prompt scores that evaluation harnesses ask for."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import msgspec

from shardline.engine.request import TokenLogprobs
from shardline.gateway.dialects.accounting import TokenReport, token_reports
from shardline.gateway.dialects.base import Origin, Reply
from shardline.gateway.dialects.openai import (
    FINISH_REASONS,
    Completion,
    CompletionOptions,
    CompletionReply,
    FinishReason,
)
from shardline.gateway.dialects.options import Count, Prompts, split_prompts
from shardline.gateway.generation.choice import Choice, Delta, Finish
from shardline.gateway.generation.job import Job, RawPrompt
from shardline.gateway.generation.logprobs import Logprobs
from shardline.gateway.text.album import Album
from shardline.gateway.text.errors import RequestError


class TextRequest(CompletionOptions, kw_only=True):
    prompt: Prompts
    logprobs: Count | bool | None = None
    n_probs: Count | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: int | None = None

    def job(self, album: Album | None) -> Job:
        if self.suffix:
            raise RequestError("suffix", "is not supported")
        if (self.best_of or 1) > (self.n or 1):
            raise RequestError("best_of", "is not supported")
        asked = self.logprobs is not None and self.logprobs is not False
        num_logprobs = int(self.logprobs or 0) if asked else self.n_probs or None
        prompts = split_prompts(self.prompt, "prompt")
        return replace(
            self.base_job(prompts, "prompt", self.n_predict, self.max_tokens, shape=self.shape),
            choices=self.n or 1,
            num_logprobs=num_logprobs,
            score_prompt=bool(self.echo) and num_logprobs is not None,
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        echoed = split_prompts(self.prompt, "prompt") if self.echo else []
        return TextReply(origin, choices, self, echoed)


class TextLogprobs(msgspec.Struct):
    """OpenAI's four lists, which start with the prompt under `echo`, and llama-server's one."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    content: list[TokenReport]


class TextChoice(msgspec.Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class _Scores:
    """Lists one choice's tokens in turn, and keeps count of their places in its text."""

    def __init__(self, origin: Origin, choice: Choice) -> None:
        self._origin = origin
        self._tokenizer = origin.tokenizer
        self._choice = choice
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def lists(self, tokens: Sequence[int], logprobs: Logprobs, echoed: str | None) -> TextLogprobs:
        """With an `echoed` text, the prompt comes first."""
        prompt, scores, later = [], Logprobs(), self._origin.gaps.later
        if echoed is not None:
            prompt, scores = self._choice.request.prompt, self._choice.prompt_logprobs
            # The BOS and the space that a tokenizer may add are not part of the echoed text.
            self._offset = len(echoed) - len(self._tokenizer.decode(prompt))

        def rows() -> Iterator[tuple[int, TokenLogprobs | None]]:
            entries = chain([None] if prompt else [], scores, logprobs)
            return zip(chain(prompt, tokens), entries, strict=True)

        size = len(prompt) + len(tokens), scores.num_numbers + logprobs.num_numbers
        return TextLogprobs(
            later(map(self._name, chain(prompt, tokens)), *size),
            later((entry.chosen if entry else None for _, entry in rows()), *size),
            later((self._top(token, entry) if entry else None for token, entry in rows()), *size),
            later(self._offsets(prompt, tokens), *size),
            token_reports(tokens, logprobs, self._origin),
        )

    def _offsets(self, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[int]:
        for index, token in enumerate(chain(prompt, tokens)):
            yield max(self._offset, 0)
            if index < len(prompt) or token not in self._tokenizer.control_tokens:
                self._offset += len(self._decoder.decode(self._tokenizer.pieces[token]))

    def _top(self, chosen: int, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in zip(entry.top_tokens, entry.top_logprobs, strict=True):
            top.setdefault(self._name(token), logprob)
        top.setdefault(self._name(chosen), entry.chosen)
        return top

    def _name(self, token: int) -> str:
        """Parts of characters get OpenAI's spelling, which keeps them apart as keys."""
        piece = self._tokenizer.pieces[token]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


@dataclass
class TextReply(CompletionReply):
    echoed: list[RawPrompt]  # empty without `echo`

    def names(self, streamed: bool) -> tuple[str, str]:
        return f"cmpl-{self.origin.id}", "text_completion"

    def whole(self) -> Completion[TextChoice]:
        def describe(c: Choice) -> TextChoice:
            return self._choice(c, c.text("content"), c.tokens, c.logprobs, True, c.finish)

        return self.frame_whole(self.each_choice(describe))

    def chunk(self, delta: Delta) -> bytes:
        text = "".join([text for _, text in delta.texts])
        part = self._choice(
            delta.choice, text, delta.tokens, delta.logprobs, delta.is_first, delta.finish
        )
        if not (part.text or part.logprobs or delta.finish):
            return b""
        return self.frame_chunk(part, part.index, finished=delta.finish is not None)

    @cached_property
    def _scores(self) -> list[_Scores]:
        return [_Scores(self.origin, choice) for choice in self.choices]

    def _choice(
        self,
        choice: Choice,
        text: str,
        tokens: Sequence[int],
        logprobs: Logprobs,
        is_first: bool,
        finish: Finish | None,
    ) -> TextChoice:
        echoed, lists = self._echo(choice) if is_first and self.echoed else None, None
        if choice.request.num_logprobs is not None:
            lists = self._scores[choice.index].lists(tokens, logprobs, echoed)
        return TextChoice(choice.index, (echoed or "") + text, lists, FINISH_REASONS[finish])

    def _echo(self, choice: Choice) -> str:
        pieces = self.origin.tokenizer.pieces
        prompt = self.echoed[choice.index // (self.options.n or 1)]
        parts = (item.encode() if isinstance(item, str) else pieces[item] for item in prompt)
        return b"".join(parts).decode(errors="replace")
