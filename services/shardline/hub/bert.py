"""Converts BERT and XLM-RoBERTa, both as `bert`: embedding models, and cross-encoders."""

import re

import gguf
from gguf import PoolingType

from shardline.hub.source import ADVICE, Config, Source
from shardline.hub.tensors import SUFFIXES, Tensor, renamed
from shardline.hub.word_vocabulary import add_word_vocabulary

_BODY = re.compile(r"^(?:bert|roberta)\.")
_UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head.")
_OLD_SUFFIXES = {"gamma": "weight", "beta": "bias"}
# A score is cls.output(tanh(cls(h))). The first layer is BERT's pooler, or RoBERTa's own.
_HEAD = {
    "pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}
# By the two spellings of sentence-transformers.
_POOLING = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}


def model(writer: gguf.GGUFWriter, source: Source, config: Config) -> dict[str, Tensor]:
    _check_config(config)
    # RoBERTa counts positions from one past its padding token.
    skipped = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"] - skipped)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    pooling = _pooling(source)
    add_word_vocabulary(writer, source.read("tokenizer.json"), config["vocab_size"])

    tensors = _named_tensors(source, config)
    if "cls.output.weight" in tensors:
        _check_head(tensors)
        pooling = PoolingType.RANK
    if pooling is not None:
        writer.add_pooling_type(pooling)
    table = tensors["position_embd.weight"]
    shape = (table.shape[0] - skipped, *table.shape[1:])
    return tensors | {"position_embd.weight": Tensor(shape, lambda: table.read()[skipped:])}


def _check_config(config: Config) -> None:
    usual = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} is {config[key]}, not {value}. {ADVICE}")


def _check_head(tensors: dict[str, Tensor]) -> None:
    labels = tensors["cls.output.weight"].shape[0]
    if labels != 1:
        raise ValueError(f"it is a classifier with {labels} labels, and a reranker has one.")
    if "cls.weight" not in tensors:
        raise ValueError("it has a classifier, but no pooler.dense.weight before it.")


def _named_tensors(source: Source, config: Config) -> dict[str, Tensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])

    def rename(name: str) -> str | None:
        stem, _, suffix = name.rpartition(".")
        suffix = _OLD_SUFFIXES.get(suffix, suffix)
        if stem in _HEAD:
            return f"{_HEAD[stem]}.{suffix}"
        return names.get_name(f"{stem}.{suffix}", SUFFIXES)

    stored = {_BODY.sub("", name): tensor for name, tensor in source.tensors.items()}
    # A pooler that feeds no classifier would pass for a reranker's head.
    unused = _UNUSED if "classifier.weight" in stored else (*_UNUSED, "pooler.")
    return renamed({name: stored[name] for name in stored if not name.startswith(unused)}, rename)


def _pooling(source: Source) -> PoolingType | None:
    if "modules.json" not in source.repository.files:
        return None
    paths = {each["type"].rpartition(".")[2]: each["path"] for each in source.read("modules.json")}
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ValueError(
            f"its vectors pass through a {min(others)} module, which is not converted."
        )
    if "Pooling" not in paths:
        return None
    settings, flag = source.read(f"{paths['Pooling']}/config.json"), "pooling_mode_"
    modes = [key.removeprefix(flag) for key in settings if key.startswith(flag) and settings[key]]
    given = settings.get("pooling_mode") or modes
    mode = given if isinstance(given, str) else " and ".join(given)
    if mode not in _POOLING:
        raise ValueError(f"its pooling is {mode!r}, and not the mean, the first token or the last.")
    return _POOLING[mode]
