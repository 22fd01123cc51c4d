"""Parsing a tool call that is written as one JSON object."""

import json
import re
from collections.abc import Container

import msgspec

from shardline.gateway.text.parsing.pieces import Pieces
from shardline.gateway.text.parsing.reader import Parse, Reader, Sink

# The usual start of a call, up to the brace of its arguments, which can then be streamed.
_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_HEAD_REACH = 200
_STRUCTURE = re.compile(r'[{}\[\]"<]')


class _Call(msgspec.Struct):
    name: str
    arguments: dict[str, object] | str | None = None
    parameters: dict[str, object] | str | None = None


def parse_json_call(reader: Reader, out: Pieces, names: Container[str] | None) -> Parse[bool]:
    """Read one object, and say whether it was a call. If not, it becomes content.

    Where no tag marks calls, only an object that has one of `names` is one. Where a tag does,
    an object that the text's end cuts before its arguments is dropped.
    """
    if names is None:
        yield from reader.skip_space()
    head = yield from reader.match(_HEAD, _HEAD_REACH)
    if head and (names is None or head[1] in names):
        reader.take(head.end())
        out.add("call", head[1])
        yield from _read_brackets(reader, out.arguments)
        yield from _read_brackets(reader, lambda _: None, depth=1)
        return True

    parts: list[str] = []
    is_cut = yield from _read_brackets(reader, parts.append)
    text = "".join(parts)
    if is_cut and names is None and text.startswith("{"):
        return False
    try:
        call = msgspec.json.decode(text, type=_Call)
    except (msgspec.DecodeError, RecursionError):
        call = _Call("")
    if not call.name or (names is not None and call.name not in names):
        out.content(text)
        return False
    given = call.arguments or call.parameters or {}
    out.add("call", call.name)
    out.arguments(given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))
    return True


def _read_brackets(reader: Reader, sink: Sink, depth: int = 0) -> Parse[bool]:
    """Pass JSON on to its last bracket or a tag outside strings. True if the text ends first."""
    while True:
        found = _STRUCTURE.search(reader.text)
        if found is None:
            sink(reader.take(len(reader.text)))
            if reader.ended:
                return True
            yield
        elif found[0] == "<":
            sink(reader.take(found.start()))
            return False
        else:
            sink(reader.take(found.end()))
            if found[0] == '"':
                yield from _read_string(reader, sink)
                continue
            depth += 1 if found[0] in "{[" else -1
            if depth <= 0:
                return False


def _read_string(reader: Reader, sink: Sink) -> Parse[None]:
    while marker := (yield from reader.until(("\\\\", '\\"', '"'), sink)):
        sink(marker)
        if marker == '"':
            return
