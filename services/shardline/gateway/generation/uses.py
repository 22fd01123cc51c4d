"""What a model is for: replies, embeddings or scores. Other requests are told so."""

import logging

from shardline.engine.request import Pooling
from shardline.gateway.generation.errors import NotSupported
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.ranking import CrossEncoder, Judge, Ranker
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.tokenizer import Tokenizer
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError
from shardline.model.purpose import read_purpose

log = logging.getLogger(__name__)


class Uses:
    def __init__(self, settings: ApiSettings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        """Raises if the model cannot do what `settings` ask for."""
        purpose = read_purpose(checkpoint)
        architecture = checkpoint.get("general.architecture", str)
        self.width = checkpoint.get(f"{architecture}.embedding_length", int)
        self.is_encoder = purpose.encoder
        self.norm = settings.embd_normalize
        pooling = settings.pooling or ("rank" if purpose.ranks else purpose.pooling) or "mean"
        self.embedding_pooling: Pooling = pooling
        self.ranker: Ranker | None = None
        if purpose.encoder:
            self.ranker = CrossEncoder(checkpoint, tokenizer) if pooling == "rank" else None
            return
        # A decoder embeds in any case, and by its file's pooling only where that is the last token.
        if settings.pooling in (None, "rank"):
            self.embedding_pooling = "last" if purpose.pooling == "last" else "mean"
        try:
            self.ranker = Judge(checkpoint, tokenizer, self.width) if pooling == "rank" else None
        except ModelError as error:
            if settings.pooling:
                raise
            log.warning("The model will not rerank: %s", error)

    def misuse(self) -> RequestError:
        """What an encoder says to a request that it is not for."""
        if self.ranker:
            use = "reranking, and writes no text and gives no embeddings; send it to /v1/rerank"
        else:
            use = "embeddings, and writes no text; send it to /v1/embeddings"
        return RequestError("model", f"this model is for {use}")

    def pooling(self, job: Job) -> Pooling | None:
        """Raises unless the model can do the job. An encoder is never given one for text."""
        if job.query is not None:
            if self.ranker is None:
                raise NotSupported("This server does not rerank; start a reranker with --rerank")
            return self.ranker.pooling
        if self.is_encoder and self.ranker:
            raise self.misuse()
        if job.embed and job.wants_one_vector and self.embedding_pooling == "none":
            raise RequestError(
                "model",
                "with pooling none there is a vector for every token, and this route has room "
                "for one; use /embedding, or start the server with another --pooling",
            )
        return self.embedding_pooling if job.embed else None
