"""Tiny repositories of BERT, XLM-RoBERTa and SmolVLM, and what transformers would make of them."""

import base64
import json
import math
import random
import struct

import numpy as np
from safetensors.numpy import load, save

from tests.support.hub import CONFIG, llama_repository, llama_weights

WIDTH, HEADS, LAYERS, POSITIONS = 64, 2, 2, 64
# Case, accents in both forms, scripts, white space, controls, and what the character map changes.
FRAGMENTS = [
    *("the", "The", "there", "cat", "s", "ing", "a", "A", "12", "é", "e\u0301", "É", "ß", "İ"),
    *(".", ",", "'", "#", "##", "$", "[", "]", "<", "/", ">", "▁", "漢字", "한국", "かな", "🙂"),
    *("Привет", "ภาษาไทย", "कि", "ﬁ", "Ａ", "½", "\u200b", "\u200d", "\0", "\x7f", "\ufffd"),
    *(" ", " ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "a" * 60),
]
_LETTERS = [*"abcdefghijklmnopqrstuvwxyz12é漢.,#<>/[]"]
_WORDS = ["the", "er", "cat", "ing", "fi"]


def random_texts(count, more=()):
    rng = random.Random(0)
    return ["".join(rng.choices([*FRAGMENTS, *more], k=rng.randrange(25))) for _ in range(count)]


def character_map(rules):
    """SentencePiece's double-array trie, with 256 places for each node, and then the results."""
    units, results, nodes = [256 << 10, *[0] * 511], b"", {b"": 256}
    for text, result in rules.items():
        key = text.encode()
        for end in range(1, len(key) + 1):
            place = nodes[key[: end - 1]] ^ key[end - 1]
            if key[:end] not in nodes:
                nodes[key[:end]] = len(units)
                units[place] = (place ^ len(units)) << 10 | key[end - 1]
                units += [0] * 256
        units[place] |= 1 << 8
        units[nodes[key]] = 1 << 31 | len(results)
        results += result.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + results


def _tokenizer(special, texts, pair, **parts):
    def template(items):
        return [
            {"Sequence" if item in "AB" else "SpecialToken": {"id": item, "type_id": kind}}
            for item, kind in items
        ]

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ids = {text: texts.index(text) for text in special}
    return parts | {
        "version": "1.0",
        "added_tokens": [{"id": ids[t], "content": t, "special": True, **flags} for t in special],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template(pair[:3]),
            "pair": template(pair),
            "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in special},
        },
    }


def wordpiece(lowercase=True, strip_accents=None):
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*_LETTERS, *_WORDS, *([] if lowercase else ["A", "The", "É"])]
    texts = special + words + [f"##{word}" for word in [*words, "▁"]] + ["▁"]
    return _tokenizer(
        special,
        texts,
        [("[CLS]", 0), ("A", 0), ("[SEP]", 0), ("B", 1), ("[SEP]", 1)],
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": strip_accents,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        model={
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {text: token for token, text in enumerate(texts)},
        },
    )


def unigram(squeezes=True, prefixes=True):
    rng, special = random.Random(0), ["<s>", "<pad>", "</s>", "<unk>"]
    words = [*_LETTERS, *_WORDS, "A"]
    texts = [*special, "▁", *words, *(f"▁{word}" for word in words[::2])]
    rules = {"ﬁ": "fi", "Ａ": "A", "e\u0301": "é", "\n": " ", "\t": " ", "\x7f": ""}
    scheme = "always" if prefixes else "never"
    steps = [{"type": "WhitespaceSplit"}] * squeezes
    steps += [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}]
    return _tokenizer(
        special,
        texts,
        [(item, 0) for item in ("<s>", "A", "</s>", "</s>", "B", "</s>")],
        normalizer={
            "type": "Precompiled",
            "precompiled_charsmap": base64.b64encode(character_map(rules)).decode(),
        },
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        model={
            "type": "Unigram",
            "unk_id": 3,
            "vocab": [[t, 0.0 if t in special else -rng.randrange(512, 2048) / 256] for t in texts],
        },
    )


def _weights(tables, layers):
    """A layer has a bias too, and is a norm if it has one dimension."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in (tables | layers).items():
        weights[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.1, shape).astype("f4")
        if name in layers:
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype("f4")
    return weights


def as_files(texts):
    return {name: json.dumps(value).encode() for name, value in texts.items()}


def modules(pooling, *more):
    kinds = ("Transformer", "Pooling", *more)
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in zip(paths, kinds, strict=True)
    ]
    return as_files({"modules.json": listed, "1_Pooling/config.json": pooling})


def encoder_repository(kind="bert", labels=0, tokenizer=None, **config):
    """An embedding model, or with `labels` a classifier. Its tokenizer leaves some rows unused."""
    is_bert, square = kind == "bert", (WIDTH, WIDTH)
    config = {
        "model_type": kind, "hidden_size": WIDTH, "intermediate_size": 96, "vocab_size": 128,
        "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "layer_norm_eps": 1e-5,
        "max_position_embeddings": POSITIONS + (0 if is_bert else 2),
        "type_vocab_size": 1 + is_bert, "pad_token_id": 0 if is_bert else 1,
    } | config  # fmt: skip
    tables = {
        "embeddings.word_embeddings": (128, WIDTH),
        "embeddings.position_embeddings": (config["max_position_embeddings"], WIDTH),
        "embeddings.token_type_embeddings": (1 + is_bert, WIDTH),
    }
    block = {f"attention.self.{name}": square for name in ("query", "key", "value")} | {
        "attention.output.dense": square, "attention.output.LayerNorm": (WIDTH,),
        "intermediate.dense": (96, WIDTH), "output.dense": (WIDTH, 96),
        "output.LayerNorm": (WIDTH,),
    }  # fmt: skip
    layers = {f"encoder.layer.{i}.{name}": block[name] for i in range(LAYERS) for name in block}
    weights = _weights(tables, layers | {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": square})
    weights["embeddings.position_ids"] = np.arange(POSITIONS)[None]
    files = modules({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False})
    if labels:
        body = "bert" if is_bert else "roberta"
        head = {"classifier": (labels, WIDTH)}
        if not is_bert:
            head = {"classifier.dense": square, "classifier.out_proj": (labels, WIDTH)}
        weights = {f"{body}.{name}": weights[name] for name in weights} | _weights({}, head)
        files = {}
    tokenizer = tokenizer or (wordpiece() if is_bert else unigram())
    files |= as_files({"config.json": config, "tokenizer.json": tokenizer})
    return files | {"model.safetensors": save(weights)}


def encoder_output(files, tokens, types):
    """The mean of the last states, or a classifier's logits."""
    config, stored = json.loads(files["config.json"]), load(files["model.safetensors"])
    w = {name.removeprefix("bert.").removeprefix("roberta."): stored[name] for name in stored}

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return (x - x.mean(-1, keepdims=True)) / spread * w[f"{name}.weight"] + w[f"{name}.bias"]

    is_bert = config["model_type"] == "bert"
    rows = {
        "word": tokens,
        "token_type": types,
        "position": np.arange(len(tokens)) + 2 * (not is_bert),
    }
    x = sum(w[f"embeddings.{name}_embeddings.weight"][rows[name]] for name in rows)
    x = norm("embeddings.LayerNorm", x)
    for layer in (f"encoder.layer.{i}" for i in range(config["num_hidden_layers"])):
        q, k, v = (
            linear(f"{layer}.attention.self.{name}", x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1]))
        mixed = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + linear(f"{layer}.attention.output.dense", mixed)
        x = norm(f"{layer}.attention.output.LayerNorm", x)
        inner = linear(f"{layer}.intermediate.dense", x)
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(f"{layer}.output.LayerNorm", x + linear(f"{layer}.output.dense", inner))
    head = (
        ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    )
    if f"{head[1]}.weight" not in w:
        return x.mean(0)
    return linear(head[1], np.tanh(linear(head[0], x[0])))


def smolvlm_repository(**vision):
    vision = {
        "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS, "image_size": 32, "patch_size": 8,
    } | vision  # fmt: skip
    block = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    block |= {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}
    block |= {"mlp.fc1": (96, WIDTH), "mlp.fc2": (WIDTH, 96)}
    layers = {f"encoder.layers.{i}.{name}": block[name] for i in range(LAYERS) for name in block}
    layers |= {"embeddings.patch_embedding": (WIDTH, 3, 8, 8), "post_layernorm": (WIDTH,)}
    tower = _weights({"embeddings.position_embedding": (16, WIDTH)}, layers)
    weights = {f"model.vision_model.{name}": tower[name] for name in tower}
    weights |= _weights({"model.connector.modality_projection.proj": (128, 4 * WIDTH)}, {})
    weights |= {n.replace("model.", "model.text_model."): x for n, x in llama_weights().items()}
    config = {"model_type": "idefics3", "text_config": CONFIG, "vision_config": vision}
    pictures = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"longest_edge": 64}}
    texts = as_files({"config.json": config, "preprocessor_config.json": pictures})
    return llama_repository() | texts | {"model.safetensors": save(weights)}
