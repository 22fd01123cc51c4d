"""Reranking, in Jina's and Cohere's shape and in that of Text Embeddings Inference."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from shardline.gateway.dialects.base import Body, Origin, Reply
from shardline.gateway.dialects.embeddings import EmbeddingUsage
from shardline.gateway.dialects.options import MAX_TEXTS, Count
from shardline.gateway.generation.choice import Choice
from shardline.gateway.generation.job import Job
from shardline.gateway.text.album import Album
from shardline.gateway.text.errors import RequestError


class Document(msgspec.Struct, omit_defaults=True):
    text: str
    image: Any = None  # refused


Documents = Annotated[list[str | Document], msgspec.Meta(min_length=1, max_length=MAX_TEXTS)]


class RerankRequest(Body, kw_only=True):
    query: str | Document
    documents: Documents | None = None
    top_n: Count | None = None
    return_documents: bool | None = None
    # With these, the reply is a bare list.
    texts: Documents | None = None
    return_text: bool | None = None

    def job(self, album: Album | None) -> Job:
        if not self.given:
            raise RequestError("documents", "is required")
        field = "documents" if self.documents else "texts"
        texts = [_text(each, f"{field}[{i}]") for i, each in enumerate(self.given)]
        query = _text(self.query, "query")
        return Job([[text] for text in texts], field, max_tokens=0, embed=True, query=query)

    def reply(self, origin: Origin, choices: list[Choice]) -> Reply:
        return RerankReply(origin, choices, self)

    @property
    def given(self) -> list[str | Document]:
        return self.documents or self.texts or []


class Result(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Ranking(msgspec.Struct, tag_field="object", tag="list"):
    model: str
    usage: EmbeddingUsage
    results: list[Result]


class Score(msgspec.Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


@dataclass
class RerankReply(Reply):
    options: RerankRequest

    def whole(self) -> Ranking | list[Score]:
        options, ranker = self.options, self.origin.uses.ranker
        assert ranker is not None
        scores = [ranker.score(choice.embedding) for choice in self.choices]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: options.top_n]
        texts = [_text(each, "") for each in options.given]
        if options.documents is None:
            return [Score(i, scores[i], texts[i] if options.return_text else None) for i in best]
        repeats = options.return_documents
        results = [Result(i, scores[i], Document(texts[i]) if repeats else None) for i in best]
        return Ranking(self.origin.model, EmbeddingUsage.of(self.choices), results)


def _text(item: str | Document, field: str) -> str:
    if isinstance(item, Document) and item.image is not None:
        raise RequestError(f"{field}.image", "is not supported: reranking takes only text")
    return item if isinstance(item, str) else item.text
