"""Embeddings, in OpenAI's shape and in llama-server's own."""

import base64
import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardline.gateway.dialects.base import Body, Origin, Reply
from shardline.gateway.dialects.openai import openai_overflow
from shardline.gateway.dialects.options import Count, Prompts, split_prompts
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.errors import InputTooLong, PromptTooLong
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.uses import Uses
from shardline.gateway.text.album import Album
from shardline.gateway.text.errors import RequestError

_INT16_PEAK = 32760  # as in llama-server


class EmbeddingRequest(Body, kw_only=True):
    input: Prompts | None = None
    content: Prompts | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embd_normalize: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 31)] | None = None
    dimensions: Count | None = None

    wants_one_vector: ClassVar[bool] = True

    def job(self, album: Album | None) -> Job:
        field, prompts = (
            ("input", self.input) if self.content is None else ("content", self.content)
        )
        if prompts is None:
            raise RequestError("input", "is required")
        inputs = split_prompts(prompts, field)
        return Job(inputs, field, max_tokens=0, embed=True, wants_one_vector=self.wants_one_vector)

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return EmbeddingReply(origin, choices, self)

    def overflow(self, error: PromptTooLong) -> PromptTooLong:
        return error if isinstance(error, InputTooLong) else openai_overflow(error)

    def vector(self, choice: Choice, uses: Uses) -> NDArray[np.float32]:
        """The choice's embedding, cut to `dimensions` and then normalized."""
        vector = choice.embedding[: self.dimensions or None].astype(np.float64)
        order = uses.norm if self.embd_normalize is None else self.embd_normalize
        return (vector / (_norm(vector, order) or 1.0)).astype("<f4")


class NativeEmbeddingRequest(EmbeddingRequest, kw_only=True):
    wants_one_vector: ClassVar[bool] = False

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return NativeEmbeddingReply(origin, choices, self)


class Embedding(msgspec.Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, choices: list[Choice]) -> "EmbeddingUsage":
        num_tokens = sum(len(choice.request.prompt) for choice in choices)
        return cls(num_tokens, num_tokens)


class EmbeddingList(msgspec.Struct, tag_field="object", tag="list"):
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class NativeEmbedding(msgspec.Struct):
    index: int
    embedding: list[list[float]]


@dataclass
class EmbeddingReply(Reply):
    options: EmbeddingRequest

    def whole(self) -> EmbeddingList:
        data = self.each_choice(lambda choice: Embedding(choice.index, self._encoded(choice)))
        return EmbeddingList(self.origin.model, data, EmbeddingUsage.of(self.choices))

    def _encoded(self, choice: Choice) -> list[float] | str:
        vector = self.options.vector(choice, self.origin.uses)
        if self.options.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()  # type: ignore[no-any-return]


@dataclass
class NativeEmbeddingReply(Reply):
    options: EmbeddingRequest

    def whole(self) -> list[NativeEmbedding]:
        return self.each_choice(lambda each: NativeEmbedding(each.index, self._vectors(each)))

    def _vectors(self, choice: Choice) -> list[list[float]]:
        """As in llama-server, those of single tokens are not normalized."""
        if choice.request.pooling != "none":
            return [self.options.vector(choice, self.origin.uses).tolist()]
        rows = choice.embedding.reshape(len(choice.request.prompt), -1)
        rows = rows[:, : self.options.dimensions or None]
        return self.origin.gaps.later((row.tolist() for row in rows), len(rows), rows.size)


def _norm(vector: NDArray[np.float64], order: int) -> float:
    if order == 2:
        return math.sqrt(vector @ vector)
    if order < 0:
        return 1.0
    largest = float(np.abs(vector).max()) or 1.0  # A high power of it would overflow.
    return largest * (float(np.linalg.norm(vector / largest, order)) if order else 1 / _INT16_PEAK)
