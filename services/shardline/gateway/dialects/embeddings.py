"""Embeddings, in OpenAI's shape and in llama-server's own."""

import base64
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardline.gateway.text.album import Album
from shardline.gateway.dialects.base import Body, Origin, Reply
from shardline.gateway.dialects.openai import openai_overflow
from shardline.gateway.dialects.options import Count, Prompts, split_prompts
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.errors import PromptTooLong
from shardline.gateway.generation.job import Job
from shardline.gateway.text.errors import RequestError


class EmbeddingRequest(Body, kw_only=True):
    input: Prompts | None = None
    content: Prompts | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embd_normalize: Literal[-1, 1, 2] | None = None
    dimensions: Count | None = None

    def job(self, album: Album | None) -> Job:
        field, prompts = (
            ("input", self.input) if self.content is None else ("content", self.content)
        )
        if prompts is None:
            raise RequestError("input", "is required")
        return Job(split_prompts(prompts, field), field, max_tokens=0, embed=True)

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return EmbeddingReply(origin, choices, self)

    def overflow(self, error: PromptTooLong) -> PromptTooLong:
        return openai_overflow(error)

    def vector(self, choice: Choice) -> NDArray[np.float32]:
        """The choice's embedding, cut to `dimensions` and then normalized."""
        vector = np.array(choice.embedding, np.float64)[: self.dimensions or None]
        order = self.embd_normalize or 2
        norm = np.linalg.norm(vector, order) if order > 0 else 1.0
        return (vector / (norm or 1.0)).astype("<f4")


class NativeEmbeddingRequest(EmbeddingRequest, kw_only=True):
    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return NativeEmbeddingReply(origin, choices, self)


class Embedding(msgspec.Struct, tag_field="object", tag="embedding"):
    index: int
    embedding: list[float] | str


class EmbeddingUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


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
        num_tokens = sum(len(choice.request.prompt) for choice in self.choices)
        return EmbeddingList(self.origin.model, data, EmbeddingUsage(num_tokens, num_tokens))

    def _encoded(self, choice: Choice) -> list[float] | str:
        vector = self.options.vector(choice)
        if self.options.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return vector.tolist()  # type: ignore[no-any-return]


@dataclass
class NativeEmbeddingReply(Reply):
    options: EmbeddingRequest

    def whole(self) -> list[NativeEmbedding]:
        vector = self.options.vector
        return self.each_choice(lambda each: NativeEmbedding(each.index, [vector(each).tolist()]))
