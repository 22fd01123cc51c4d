"""The fields for sampling, stopping and grammars, which every generating route takes."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from shardline.engine.request import sampler_names
from shardline.gateway.dialects.base import Body
from shardline.gateway.generation.job import Job, RawPrompt
from shardline.gateway.text.chat import Chat
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.grammar import Shape, json_shape
from shardline.gateway.text.tokenizer import are_ids

MAX_N = 128
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_TEXTS = 1 << 14  # strings in one field, each of which is tokenized on its own

MESSAGES = Meta(min_length=1, max_length=1 << 15)
TOOLS = Meta(max_length=4096)
NAMES = Meta(max_length=256)
_BIASES = Meta(max_length=1 << 18)
_LISTED = Meta(max_length=1 << 14, description="A JSON list of strings, or texts between commas.")

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
TokenId = Count
CountOrAll = Annotated[int, Meta(ge=-1, lt=1 << 31)]
TokenLimit = Annotated[int, Meta(ge=-2, description="Negative is the server's default.")]
Choices = Annotated[int, Meta(ge=1, le=MAX_N)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-1000, le=1000)]
Bias = Annotated[float, Meta(ge=-1e30, le=1e30)] | bool
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
Prompts = str | list[TokenId | str | list[TokenId | str]]

_SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
    *("typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "min_keep"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
)
# What llama-server has and we lack, with the range of values that leaves each off.
_MISSING_SAMPLERS = {
    "tfs_z": (1, math.inf),
    "dynatemp_range": (-math.inf, 0),
    "adaptive_target": (-math.inf, 0),
    "mirostat": (0, 0),
}


class Options(Body, kw_only=True):
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_k: CountOrAll | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    seed: int | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    repeat_last_n: CountOrAll | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    min_keep: Count | None = None
    dry_multiplier: Penalty | None = None
    dry_base: float | None = None
    dry_allowed_length: Count | None = None
    dry_penalty_last_n: CountOrAll | None = None
    dry_sequence_breakers: Annotated[list[str], NAMES] | Annotated[str, _LISTED] | None = None
    logit_bias: (
        Annotated[dict[str, Bias], _BIASES]
        | Annotated[list[tuple[TokenId | str, Bias]], _BIASES]
        | None
    ) = None
    samplers: Annotated[list[str], NAMES] | Annotated[str, NAMES] | None = None
    stop: Stop | Stops | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None

    # Refused unless they are off.
    tfs_z: float | None = None
    dynatemp_range: float | None = None
    adaptive_target: float | None = None
    mirostat: int | None = None
    post_sampling_probs: bool | None = None
    grammar_lazy: bool | None = None
    lora: list[Any] | None = None

    @property
    def is_streamed(self) -> bool:
        return bool(self.stream)

    def base_job(
        self,
        prompts: Chat | list[RawPrompt],
        prompt_field: str,
        *limits: int | None,
        shape: Shape | None = None,
    ) -> Job:
        """A job with the shared fields. The first of `limits` that is given bounds its tokens."""
        self._refuse_missing_features()
        limit = next((limit for limit in limits if limit is not None), -1)
        given = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        given["dry_sequence_breakers"] = self._breakers()
        return Job(
            prompts,
            prompt_field,
            max_tokens=limit if limit >= 0 else None,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            ignore_eos=self.ignore_eos,
            cache_prompt=self.cache_prompt,
            seed=self.seed,
            sampling={name: value for name, value in given.items() if value is not None},
            samplers=sampler_names(self.samplers) if self.samplers else None,
            logit_bias=self._biases(),
            shape=self._only_shape(shape),
        )

    def _refuse_missing_features(self) -> None:
        for name, (least, most) in _MISSING_SAMPLERS.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                off = most if math.isfinite(most) else least
                raise RequestError(name, f"this sampler is not supported; leave it out or at {off}")
        for name in ("post_sampling_probs", "grammar_lazy", "lora"):
            if getattr(self, name):
                raise RequestError(name, "is not supported")

    def _breakers(self) -> tuple[str, ...] | None:
        """SillyTavern holds them as one string, and sends that to some kinds of server."""
        breakers = self.dry_sequence_breakers
        if not isinstance(breakers, str):
            return None if breakers is None else tuple(breakers)
        try:
            return msgspec.json.decode(breakers, type=tuple[str, ...])
        except msgspec.DecodeError:
            return tuple(breakers.split(","))

    def _biases(self) -> list[tuple[int | str, float]]:
        pairs = self.logit_bias or []
        if isinstance(pairs, dict):
            pairs = [(_token_or_text(key), bias) for key, bias in pairs.items()]
        check_texts((key for key, _ in pairs), "logit_bias")
        return [(key, -math.inf if bias is False else float(bias)) for key, bias in pairs]

    def _only_shape(self, own: Shape | None) -> Shape | None:
        shapes = [own] if own else []
        if self.json_schema is not None:
            shapes.append(json_shape("json_schema", self.json_schema))
        if self.grammar:
            shapes.append(Shape("grammar", self.grammar))
        if len(shapes) > 1:
            raise RequestError(shapes[1].field, f"cannot be used together with {shapes[0].field}")
        return shapes[0] if shapes else None


def split_prompts(prompts: Prompts, field: str) -> list[RawPrompt]:
    """A list with token ids in it is one prompt, and any other list holds several."""
    if isinstance(prompts, str):
        return [[prompts]]
    if are_ids(prompts):
        return [prompts]
    kinds = set(map(type, prompts))
    if kinds >= {int, list}:
        raise RequestError(field, "cannot mix token ids with lists")
    split: list[Any] = [prompts]
    if prompts and int not in kinds:
        split = [prompt if isinstance(prompt, list) else [prompt] for prompt in prompts]
    check_texts(chain.from_iterable(split), field)
    return split


def check_texts(items: Iterable[object], field: str) -> None:
    if (count := sum(type(item) is str for item in items)) > MAX_TEXTS:
        raise RequestError(field, f"{count} strings pass the limit of {MAX_TEXTS}")


def _token_or_text(key: str) -> int | str:
    if not key.removeprefix("-").isdecimal():
        return key
    if key.startswith("-") or len(key) > 10:
        raise RequestError("logit_bias", f"token {key[:20]} is outside the vocabulary")
    return int(key)
