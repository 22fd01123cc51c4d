"""Parsing a tool call whose arguments stand in tags, into JSON typed by the tool's schema."""

import json
from collections.abc import Mapping

import msgspec

from shardline.gateway.text.chat import Schema
from shardline.gateway.text.parsing.pieces import Pieces
from shardline.gateway.text.parsing.reader import Parse, Reader
from shardline.gateway.text.schemas import ANY_TYPE, json_type, parameter_schemas, schema_types
from shardline.gateway.text.tool_formats import CALL_CLOSE, CALL_OPEN, TagFormat

# Templates print earlier calls' values as Python does, and models copy that.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def parse_tag_call(
    reader: Reader, out: Pieces, tags: TagFormat, tools: Mapping[str, Schema]
) -> Parse[bool]:
    """Read one call, from its name to its last argument, and say whether there was one.

    The arguments of a call that the text's end cuts inside a value stay unfinished JSON, so
    that no client runs half of a command.
    """
    name_ends = (tags.name_close,) if tags.name_close else (tags.key_open, CALL_CLOSE)
    name, marker = yield from reader.collect(*name_ends)
    name = name.strip()
    if marker is None or not name:
        return False
    reader.text = marker.removeprefix(tags.name_close) + reader.text
    out.add("call", name)
    out.arguments("{")

    root = tools.get(name, {})
    schemas = parameter_schemas(root)
    separator = ""
    # Other text between the arguments is dropped, or the tags after it would become content.
    ends = [tag for tag in (tags.arguments_close, CALL_CLOSE, tags.name_open, CALL_OPEN) if tag]
    while (marker := (yield from reader.collect(tags.key_open, *ends))[1]) == tags.key_open:
        key = (yield from reader.collect(tags.key_close))[0].strip()
        if tags.value_open:
            yield from reader.accept(tags.value_open)
        out.arguments(f"{separator}{_json(key)}: ")
        separator = ", "
        if not (yield from _parse_value(reader, out, tags, schema_types(schemas.get(key), root))):
            return True
    reader.text = (marker or "") + reader.text
    out.arguments("}")
    return True


def _parse_value(
    reader: Reader, out: Pieces, tags: TagFormat, types: frozenset[str]
) -> Parse[bool]:
    while not reader.text and not reader.ended:
        yield
    reader.text = reader.text.removeprefix(tags.padding)
    closings = (tags.padding + tags.value_close, tags.value_close)
    if types == {"string"}:
        out.arguments('"')
        marker = yield from reader.until(closings, lambda text: out.arguments(_json(text)[1:-1]))
        out.arguments('"' if marker else "")
    else:
        text, marker = yield from reader.collect(*closings)
        out.arguments(_typed(text, types) if marker else "")
    return marker is not None


def _typed(text: str, types: frozenset[str]) -> str:
    """The value as JSON: what it spells if the schema allows that, and otherwise a string."""
    bare = text.strip()
    if types != ANY_TYPE:
        bare = _PYTHON_WORDS.get(bare, bare)
    try:
        kind = json_type(msgspec.json.decode(bare))
    except (msgspec.DecodeError, RecursionError):
        return _json(text)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return bare if "string" not in types or (allowed and kind != "string") else _json(text)


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
