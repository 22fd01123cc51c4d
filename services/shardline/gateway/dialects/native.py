"""llama-server's own /completion."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from shardline.engine.request import Sampling
from shardline.gateway.dialects.accounting import Timings, TokenReport, token_reports
from shardline.gateway.dialects.base import Origin, Reply, event
from shardline.gateway.dialects.options import (
    NAMES,
    Choices,
    Count,
    Options,
    TokenId,
    TokenLimit,
    split_prompts,
)
from shardline.gateway.generation.choice import Choice, Delta, Finish
from shardline.gateway.generation.job import Infill, Job, LineLimits, RawPrompt
from shardline.gateway.text.album import NO_PROJECTOR, Album
from shardline.gateway.text.errors import RequestError

StopType = Literal["eos", "word", "limit"]
_STOP_TYPES: dict[Finish | None, StopType] = {"end": "eos", "word": "word", "length": "limit"}


class NativeOptions(Options, kw_only=True):
    n_predict: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_cmpl: Choices | None = None
    n: Choices | None = None
    n_probs: Count | None = None
    return_tokens: bool | None = None
    timings_per_token: bool | None = None
    response_fields: Annotated[list[str], NAMES] | None = None
    n_indent: Count | None = None
    t_max_predict_ms: float | None = None

    def job_for(self, prompts: Infill | list[RawPrompt]) -> Job:
        limits = LineLimits(self.n_indent or 0, (self.t_max_predict_ms or 0) / 1e3)
        return replace(
            self.base_job([], "prompt", self.n_predict, self.max_tokens),
            prompts=prompts,
            line_limits=limits if limits.indent or limits.seconds > 0 else None,
            choices=self.n_cmpl or self.n or 1,
            num_logprobs=self.n_probs or None,
        )

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return NativeReply(origin, choices, self)


class MarkedPrompt(msgspec.Struct):
    """A text with the `media_marker` of /props in the place of each picture."""

    prompt_string: str
    multimodal_data: list[str] | None = None

    def text(self, field: str, album: Album | None) -> str:
        if not (pictures := self.multimodal_data):
            return self.prompt_string
        field += ".multimodal_data"
        if album is None:
            raise RequestError(field, NO_PROJECTOR)
        if (count := self.prompt_string.count(album.marker)) != len(pictures):
            problem = f"has {len(pictures)} pictures, and prompt_string has {album.marker!r}"
            raise RequestError(field, f"{problem} {count} times; the two must be equal")
        first, *rest = self.prompt_string.split(album.marker)
        slots = (album.add(data, f"{field}[{i}]") for i, data in enumerate(pictures))
        return first + "".join(slot + text for slot, text in zip(slots, rest, strict=True))


class NativeRequest(NativeOptions, kw_only=True):
    prompt: str | MarkedPrompt | list[TokenId | str | MarkedPrompt | list[TokenId | str]]

    def job(self, album: Album | None) -> Job:
        prompt: Any = self.prompt
        if isinstance(prompt, MarkedPrompt):
            prompt = prompt.text("prompt", album)
        elif MarkedPrompt in (kinds := set(map(type, prompt if isinstance(prompt, list) else ()))):
            if int in kinds:
                raise RequestError("prompt", "cannot mix token ids with objects")
            prompt = [
                each.text(f"prompt[{i}]", album) if isinstance(each, MarkedPrompt) else each
                for i, each in enumerate(prompt)
            ]
        return self.job_for(split_prompts(prompt, "prompt"))


class GenerationSettings(msgspec.Struct):
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    typical_p: float
    top_n_sigma: float
    xtc_probability: float
    xtc_threshold: float
    min_keep: int
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: tuple[str, ...]
    samplers: tuple[str, ...]
    n_predict: int
    max_tokens: int

    @classmethod
    def of(cls, sampling: Sampling, max_tokens: int) -> "GenerationSettings":
        values = msgspec.structs.asdict(sampling) | {"n_predict": max_tokens}
        return msgspec.convert(values | {"max_tokens": max_tokens}, cls)


class NativeChunk(msgspec.Struct, kw_only=True, omit_defaults=True):
    index: int
    content: str
    tokens: list[int]
    stop: bool
    id_slot: int
    tokens_predicted: int
    tokens_evaluated: int
    timings: Timings | None = None
    completion_probabilities: list[TokenReport] | None = None


class NativeResult(NativeChunk, kw_only=True):
    model: str
    prompt: str
    generation_settings: GenerationSettings
    has_new_line: bool
    truncated: bool
    stop_type: StopType
    stopping_word: str
    tokens_cached: int


# One result, or a list for several prompts or choices. `response_fields` makes any object.
NATIVE_RESULTS = NativeResult, list[NativeResult], list[dict[str, Any]], dict[str, Any]


@dataclass
class NativeReply(Reply):
    options: NativeOptions

    def whole(self) -> object:
        results = self.each_choice(partial(self._result, streamed=False))
        return results[0] if len(self.choices) == 1 else results

    def chunk(self, delta: Delta) -> bytes:
        choice, origin = delta.choice, self.origin
        chunk = NativeChunk(
            index=choice.index,
            content="".join([text for _, text in delta.texts]),
            tokens=delta.tokens,
            stop=False,
            id_slot=-1,
            tokens_predicted=len(choice.tokens),
            tokens_evaluated=len(choice.request.prompt),
            timings=Timings.of(choice) if self.options.timings_per_token else None,
        )
        if delta.logprobs:
            chunk.completion_probabilities = token_reports(delta.tokens, delta.logprobs, origin)
        out = event(chunk) if chunk.tokens or chunk.content else b""
        return out + event(self._result(choice, streamed=True)) if delta.finish else out

    def _result(self, choice: Choice, streamed: bool) -> object:
        request, tokenizer, content = choice.request, self.origin.tokenizer, choice.text("content")
        result = NativeResult(
            index=choice.index,
            content="" if streamed else content,
            tokens=choice.tokens.tolist() if self.options.return_tokens and not streamed else [],
            stop=True,
            id_slot=-1,
            tokens_predicted=len(choice.tokens),
            tokens_evaluated=len(request.prompt),
            timings=Timings.of(choice),
            model=self.origin.model,
            prompt=tokenizer.decode(request.prompt),
            generation_settings=GenerationSettings.of(request.sampling, request.max_tokens),
            has_new_line="\n" in content,
            truncated=False,
            stop_type=_STOP_TYPES[choice.finish],
            stopping_word=choice.stop_word or "",
            tokens_cached=choice.cached_tokens,
        )
        if choice.logprobs and not streamed:
            reports = token_reports(choice.tokens, choice.logprobs, self.origin)
            result.completion_probabilities = reports
        paths = self.options.response_fields
        return _select(result, paths) if paths else result


def _select(result: NativeResult, paths: list[str]) -> dict[str, Any]:
    """The fields at paths such as "generation_settings/seed". Unknown paths are left out."""
    selected = {}
    for path in paths:
        value: Any = result
        for name in path.split("/"):
            known = name in getattr(value, "__struct_fields__", ())
            value = getattr(value, name) if known else None
        if value is not None:
            selected[path] = value
    return selected
