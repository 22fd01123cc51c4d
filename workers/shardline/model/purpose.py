"""What a model is for, as far as its file tells."""

from dataclasses import dataclass
from typing import Literal, get_args

from shardline.model.checkpoint import Checkpoint
from shardline.model.encoder.config import CLASSIFIER, is_encoder, read_bert_config
from shardline.model.families import read_config
from shardline.model.keys import Keys

# A vector for every token, their mean, the first, the last, or the scores of an encoder's head.
Pooling = Literal["none", "mean", "cls", "last", "rank"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)  # by GGUF's numbers


@dataclass(frozen=True)
class Purpose:
    encoder: bool  # whether it only turns whole inputs into vectors or scores
    vocab: int
    pooling: Pooling | None  # if the file names one
    ranks: bool  # whether the file has a head that scores an input


def read_purpose(checkpoint: Checkpoint) -> Purpose:
    """Raises ModelError for a file that cannot be served."""
    if is_encoder(checkpoint):
        bert = read_bert_config(checkpoint)
        own = None if bert.pooling is None else POOLINGS[bert.pooling]
        return Purpose(True, bert.vocab, own, bert.labels > 0)
    config = read_config(checkpoint)
    number = Keys(checkpoint, config.architecture).size("pooling_type", -1, least=-1, most=1 << 32)
    own = POOLINGS[number] if number in range(len(POOLINGS)) else None
    ranks = f"{CLASSIFIER}.weight" in checkpoint.tensors
    return Purpose(False, config.vocab, own, ranks)
