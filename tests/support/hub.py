"""A stand-in for the hub on loopback, and tiny repositories to put on it."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
from safetensors.numpy import save


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home = home
        self.repositories = {}  # name: {file: bytes}
        self.token = None
        self.commit = "c" * 40
        self.refusals = {}  # verb or file name: status
        self.stall_after = None  # bytes of a file, until `released` is set
        self.released = threading.Event()
        self.starts = []  # of each download
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def environment(self):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "LLAMA_"))}
        endpoint = f"http://127.0.0.1:{self.server_port}"
        return kept | {"HF_ENDPOINT": endpoint, "HF_HOME": str(self.home)}

    @property
    def downloads(self):
        marker = "/resolve/main/"
        return [
            p.partition(marker)[2] for verb, p in self.requests if verb == "GET" and marker in p
        ]

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append((self.command, path))
        if status := hub.refusals.get(self.command) or hub.refusals.get(path.rpartition("/")[2]):
            return self.reply(status, b"", {})
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/\w+/(.+))?", path)
        files = hub.repositories.get(route[1]) if route else None
        if files is None or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        if route[2] is None:
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": route[1], "sha": hub.commit, "siblings": siblings}
            return self.reply(200, json.dumps(listing).encode(), {})
        content = files[route[2]]
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": hub.commit}
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        if self.command == "GET":
            hub.starts.append(start)
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self.reply(206 if start else 200, content[start:], headers, hub.stall_after)

    do_HEAD = do_GET

    def reply(self, status, body, headers, stall_after=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:stall_after])
            if stall_after:
                self.server.released.wait()

    def log_message(self, *arguments):
        pass


CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
    "vocab_size": 320,
}
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}


def llama_weights():
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (320, 128), "model.norm": (128,), "lm_head": (320, 128)}
    for index in range(2):
        layer = {
            "input_layernorm": (128,), "post_attention_layernorm": (128,),
            "self_attn.q_proj": (128, 128), "self_attn.k_proj": (64, 128),
            "self_attn.v_proj": (64, 128), "self_attn.o_proj": (128, 128),
            "mlp.gate_proj": (160, 128), "mlp.up_proj": (160, 128), "mlp.down_proj": (128, 160),
        }  # fmt: skip
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {
        f"{name}.weight": rng.normal(0, 0.1, size).astype("f2") for name, size in shapes.items()
    }


def tokenizer(sentencepiece=False):
    """Either kind of tokenizer.json. The order of its merges decides how "there" splits."""
    space = "▁" if sentencepiece else "Ġ"
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *(chr(256 + n) for n in range(256 - len(printable)))]
    if sentencepiece:
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ther12"]
    merges = ["e r", "h e", f"{space} t", f"{space}t he", "1 2"]
    special = ["<unk>", "<s>", "</s>"]
    vocabulary = special + alphabet + sorted(merge.replace(" ", "") for merge in merges)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    marks = [
        {"type": "Prepend", "prepend": space},
        {"type": "Replace", "pattern": {"String": " "}, "content": space},
    ]
    splits = [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True, **flags}
            for token, text in enumerate(special)
        ],
        "normalizer": {"type": "Sequence", "normalizers": marks} if sentencepiece else None,
        "pre_tokenizer": None if sentencepiece else {"type": "Sequence", "pretokenizers": splits},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>" if sentencepiece else None,
            "byte_fallback": sentencepiece,
            "vocab": {text: token for token, text in enumerate(vocabulary)},
            "merges": merges,
        },
    }


def llama_repository(sentencepiece=False, **config):
    texts = {
        "config.json": CONFIG | config,
        "tokenizer.json": tokenizer(sentencepiece),
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "chat_template": "{{ 1 }}",
        },
    }
    files = {name: json.dumps(value).encode() for name, value in texts.items()}
    return files | {"model.safetensors": save(llama_weights())}
