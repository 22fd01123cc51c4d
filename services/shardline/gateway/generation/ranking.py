"""Scoring documents against a query: the prompt for each pair, and what its result means."""

import re

import numpy as np
from gguf import dequantize
from numpy.typing import NDArray

from shardline.engine.request import Pooling
from shardline.gateway.text.checks import Check
from shardline.gateway.text.tokenizer import Ids, Tokenizer
from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.config import CLASSIFIER, read_bert_config

_HEAD = f"{CLASSIFIER}.weight"
_TEMPLATE = "tokenizer.chat_template.rerank"
# What Qwen3-Reranker was trained on. The files that lack its head lack this too.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_FIELD = re.compile(r"\{(query|document)\}")
_CONTROL = re.compile(r"(<\|\w+\|>)")


class CrossEncoder:
    """Reads both texts as one input, and its head gives a logit."""

    pooling: Pooling = "rank"

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Without the layer before the last, all scores are near zero and in another order.
        if name := read_bert_config(checkpoint).missing_head:
            raise checkpoint.error(
                f"it cannot rerank, since the tensor {name} is missing. If it is a "
                "cross-encoder, its converter dropped that: give -hf the original repository"
            )

    def prompt(self, query: str, document: str, check: Check) -> tuple[Ids, bytes]:
        """Its tokens, and their types."""
        texts = (self._tokenizer.encode(text, False, check) for text in (query, document))
        tokens, types = self._tokenizer.pair(*texts)
        return tokens, types.astype(np.uint8).tobytes()

    def score(self, result: NDArray[np.float32]) -> float:
        return float(result[0])


class Judge:
    """A decoder that is asked whether the document fits. The score is the chance of its yes."""

    pooling: Pooling = "last"

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer = tokenizer
        is_qwen3 = checkpoint.get("general.architecture", str).startswith("qwen3")
        template = checkpoint.get(_TEMPLATE, str, _QWEN3_TEMPLATE * is_qwen3)
        if set(_FIELD.findall(template)) != {"query", "document"}:
            raise checkpoint.error(
                f"it cannot rerank, since it has no {_TEMPLATE} with {{query}} and {{document}}"
            )
        self._pieces = [
            piece if _FIELD.search(piece) else tokenizer.encode(piece)
            for piece in _CONTROL.split(template)
        ]
        yes, no = self._answers(checkpoint, width).astype(np.float64)
        self._margin = yes - no

    def prompt(self, query: str, document: str, check: Check) -> tuple[Ids, bytes]:
        """Control tokens that either text quotes stay text."""
        texts, encode = {"query": query, "document": document}, self._tokenizer.encode
        runs = [
            encode(_FIELD.sub(lambda field: texts[field[1]], piece), False, check)
            if isinstance(piece, str)
            else piece
            for piece in self._pieces
        ]
        return np.concatenate(runs), b""

    def score(self, result: NDArray[np.float32]) -> float:
        """`result` is the last state, from which the logits of yes and no follow."""
        return float(np.exp(-np.logaddexp(0, -(self._margin @ result))))

    def _answers(self, checkpoint: Checkpoint, width: int) -> NDArray[np.float32]:
        """The head's two rows. Without one, the same rows of the matrix that gives all logits."""
        if _HEAD in checkpoint.tensors:
            head = checkpoint.weight(_HEAD, 2, width)
            return dequantize(head.data, head.type)
        words = [self._tokenizer.encode(word) for word in ("yes", "no")]
        if any(len(word) != 1 for word in words):
            raise checkpoint.error(
                f"it cannot rerank, since the tensor {_HEAD} is missing, "
                "and its vocabulary has no tokens for yes and no"
            )
        name = "output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"
        table = checkpoint.weight(name, len(self._tokenizer), width)
        return dequantize(table.data[np.concatenate(words)], table.type)


Ranker = CrossEncoder | Judge
