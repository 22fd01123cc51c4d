"""The public surface of this checkout, as names that each have a set of details.

A later checkout keeps a release's surface if it has every name, with at least the same details.
"""

import json
import re
import tarfile
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import reduce
from operator import getitem

from prometheus_client.parser import text_string_to_metric_families

from shardline.cli.main import COMMANDS
from shardline.cli.parser import IGNORED, UsageError, parse
from tests.api.harness import scripted_gateway, write_chat_model
from tests.released.probes import POSTS, READS
from tests.support.server import ROOT, Server
from tests.support.templates import MAY_THINK

REPOSITORY, KEY = "tiny/llama", "key"
# Each flag is tried with these, and with the words of its own help.
_VALUES = (
    *("0", "1", "-1", "0.5", "8080", "on", "off", "auto", "all", "{}", "3,1", "15-1", "/llm"),
    *("CPU,CUDA0", "127.0.0.1:6379", "http://127.0.0.1"),
)


def command_line(folder):
    """Each flag's commands and accepted values, and the flags that each variable stands for."""
    file = folder / "value"
    file.write_text("{}")
    surface = defaultdict(set)
    for command, about in COMMANDS.items():
        for flag in (flag for group in about.groups.values() for flag in group):
            accepted = _accepted(flag, str(file))
            if not accepted:
                continue
            text = str(file) if accepted[0] == "FILE" else accepted[0]
            for name in flag.names:
                meaning = parse(about.groups, [f"{name}={text}"], {})
                effect = [] if IGNORED in meaning else ["has an effect"]
                surface[f"flag {name}"] |= {command, *effect, *(f"={each}" for each in accepted)}
                with suppress(UsageError):
                    parse(about.groups, [name], {})
                    surface[f"flag {name}"].add("needs no value")
                for variable in (flag.variable or "").split():
                    if effect and parse(about.groups, [], {variable: text}) == meaning:
                        surface[f"variable {variable}"].add(name)
    return surface


def _accepted(flag, file):
    def accepts(text):
        with suppress(ValueError):
            flag.parse(text)
            return True
        return False

    words = re.findall(r"\w[\w.-]*\w", flag.help or "")
    if accepts("any text"):
        return ["any text"]
    return [text for text in (*_VALUES, *words) if accepts(text)] or ["FILE"] * accepts(file)


def other_variables():
    """Those that no flag stands for. Tests of their own show what they do."""
    roots = (ROOT / root for root in ("services", "workers", "kernels"))
    source = "".join(path.read_text() for root in roots for path in root.rglob("*.py"))
    names = re.findall(r'"((?:SHARDLINE|CUPY|CUDA|RAY_AUTH)_[A-Z_]+)"', source)
    return {f"variable {name}": set() for name in names}


def chart_values():
    schema = json.loads((ROOT / "helm/shardline/values.schema.json").read_text())

    def walk(path, node):
        if "$ref" in node:
            node = reduce(getitem, node["$ref"].split("/")[1:], schema)
        kinds = node.get("type", [])
        details = [kinds] if isinstance(kinds, str) else kinds
        yield f"value {path}", {*details, *(f"={each}" for each in node.get("enum", []))}
        each = node.get("items") or node.get("additionalProperties")
        children = node.get("properties", {}) | ({"*": each} if each else {})
        for name, child in children.items():
            yield from walk(f"{path}.{name}", child)

    return {k: v for name, node in schema["properties"].items() for k, v in walk(name, node)}


@contextmanager
def serving(cache, folder):
    """A server of the converted model in this archive of a hub cache."""
    with tarfile.open(cache) as archive:
        archive.extractall(folder, filter="data")
    flags = "-hf", REPOSITORY, "--offline", "-dev", "none", "-t", "1", "--api-key", KEY
    with Server(*flags, "--chat-template", MAY_THINK, env={"HF_HOME": str(folder)}) as server:
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def routes(client):
    """The fields that each route takes and declares, and those of a real server's replies."""
    surface = {f"gives {path}": _reply(client.get(path)) for path in READS}
    document = client.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            surface[f"takes {method.upper()} {path}"] = {
                *(parameter["name"] for parameter in operation.get("parameters", [])),
                *_declared_fields(operation.get("requestBody", {}), document),
            }
            declared = _declared_fields(operation["responses"]["200"], document)
            surface[f"declares {method.upper()} {path}"] = set(declared)
    return surface


def replies(folder):
    """The fields of replies in which the model's words matter, so that a script says them."""
    surface = {}
    with scripted_gateway(write_chat_model(folder / "chat.gguf", MAY_THINK)) as gateway:
        for label, (path, body, words) in POSTS.items():
            gateway.fleet.reset()
            gateway.fleet.say(words)
            surface[f"gives {label}"] = _reply(gateway.http.post(path, json=body))
    return surface


def metrics(client):
    client.post("/completion", json={"prompt": "the", "n_predict": 3}).raise_for_status()
    return {
        f"metric {family.name}": {family.type, *(k for s in family.samples for k in s.labels)}
        for family in text_string_to_metric_families(client.get("/metrics").text)
    }


def scores(client):
    """The model's log-probabilities of a text."""
    body = {"prompt": "the cat is there 12", "echo": True, "logprobs": 1, "max_tokens": 0}
    logprobs = client.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    return {"tokens": logprobs["tokens"], "logprobs": logprobs["token_logprobs"][1:]}


def _declared_fields(node, document, path=""):
    if isinstance(node, list):
        for each in node:
            yield from _declared_fields(each, document, path)
    elif isinstance(node, dict) and path.count(".") < 4:  # some schemas hold themselves
        for key, value in node.items():
            if key == "$ref":
                target = document["components"]["schemas"][value.rpartition("/")[2]]
                yield from _declared_fields(target, document, path)
            elif key == "properties":
                for name, child in value.items():
                    yield f"{path}.{name}"
                    yield from _declared_fields(child, document, f"{path}.{name}")
            else:
                yield from _declared_fields(value, document, path)


def _reply(reply):
    kind = reply.headers["Content-Type"].partition(";")[0]
    texts = re.findall(r"^data: (\{.*)", reply.text, re.MULTILINE)
    values = [reply.json()] if kind == "application/json" else map(json.loads, texts)
    return {
        *(kind, f"status {reply.status_code}"),
        *(f"header {name}" for name in reply.headers if name.startswith("x-")),
        *(field for value in values for field in _fields(value)),
    }


def _fields(value, path=""):
    """Each path with its JSON type. The value of a tag is part of the surface too."""
    if isinstance(value, dict):
        for key, child in value.items():
            # A completion's alternatives are keyed by their text.
            by_text = path.endswith("logprobs.top_logprobs[]")
            yield from _fields(child, f"{path}.{'*' if by_text else key}")
    elif isinstance(value, list):
        yield f"{path}: list"
        for child in value:
            yield from _fields(child, f"{path}[]")
    elif path.endswith((".type", ".object", ".role", "finish_reason", "stop_reason")):
        yield f"{path}={value}"
    else:
        yield f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"
