"""What a model is for: replies, embeddings or scores. Other requests are told so."""

from shardline.engine.request import Pooling
from shardline.gateway.generation.errors import NotSupported
from shardline.gateway.generation.job import Job
from shardline.gateway.generation.ranking import CrossEncoder, Judge, Ranker
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.tokenizer import Tokenizer
from shardline.model.checkpoint import Checkpoint
from shardline.model.purpose import read_purpose


class Uses:
    def __init__(self, settings: ApiSettings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        """Raises if the model cannot do what `settings` ask for."""
        purpose = read_purpose(checkpoint)
        architecture = checkpoint.get("general.architecture", str)
        self.width = checkpoint.get(f"{architecture}.embedding_length", int)
        self.is_encoder = purpose.encoder
        self.norm = settings.embd_normalize
        pooling = settings.pooling or ("rank" if purpose.ranks else purpose.pooling) or "mean"
        self.ranker: Ranker | None = None
        if pooling == "rank" and purpose.encoder:
            self.ranker = CrossEncoder(checkpoint, tokenizer)
        elif pooling == "rank":
            self.ranker = Judge(checkpoint, tokenizer, self.width)
        # A decoder embeds in any case, and by its file's pooling only where that is the last token.
        is_chosen = purpose.encoder or settings.pooling not in (None, "rank") or pooling == "last"
        self.embedding_pooling: Pooling = pooling if is_chosen else "mean"

    def pooling(self, job: Job) -> Pooling | None:
        """Raises unless the model can do the job."""
        if job.query is not None:
            if self.ranker is None:
                raise NotSupported("This server does not rerank; start a reranker with --rerank")
            return self.ranker.pooling
        if self.is_encoder and self.ranker:
            problem = "writes no text and gives no embeddings; send it to /v1/rerank"
            raise RequestError("model", f"this model is for reranking, and {problem}")
        if self.is_encoder and not job.embed:
            problem = "this model is for embeddings, and writes no text; send it to /v1/embeddings"
            raise RequestError("model", problem)
        if job.embed and job.wants_one_vector and self.embedding_pooling == "none":
            raise RequestError(
                "model",
                "with pooling none there is a vector for every token, and this route has room "
                "for one; use /embedding, or start the server with another --pooling",
            )
        return self.embedding_pooling if job.embed else None
