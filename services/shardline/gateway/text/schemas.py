"""What a JSON Schema refers to, and what a tool's says about the types of its parameters.

Schemas come from clients unchecked, so whatever is malformed counts as saying nothing.
"""

from collections.abc import Iterator

from shardline.gateway.text.chat import Schema

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(_TYPE_NAMES.values())
DEFINITION_KEYS = ("$defs", "definitions")
# References may form cycles, and a few of them can describe a huge tree.
_MAX_VISITS = 256
_MAX_DEPTH = 128  # of a pointer, as of a body


def json_type(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def parameter_schemas(root: Schema) -> dict[str, object]:
    properties = root.get("properties")
    return properties if isinstance(properties, dict) else {}


def schema_types(schema: object, root: Schema) -> frozenset[str]:
    """The JSON types that a value of `schema`, a part of `root`, may have."""
    types: set[str] = set()
    followed: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_VISITS):
        if not pending:
            return frozenset(types) or ANY_TYPE
        match pending.pop():
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(name for name in names[: len(ANY_TYPE)] if isinstance(name, str))
            case {"enum": list(values)}:
                types.update(_TYPE_NAMES[kind] for kind in set(map(type, values)))
            case {"const": value}:
                types.add(json_type(value))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                pending += parts[:_MAX_VISITS]
            case {"$ref": str(pointer)}:
                pending += [] if pointer in followed else [_resolve(pointer, root)]
                followed.add(pointer)
            case _:
                break
    return ANY_TYPE


def references(pointer: str, root: Schema) -> Iterator[str]:
    """The pointers in the part of `root` at `pointer`, but not in its definitions."""
    pending = [_resolve(pointer, root)]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            pending += (value for key, value in part.items() if key not in DEFINITION_KEYS)
            if isinstance(target := part.get("$ref"), str):
                yield target


def _resolve(pointer: str, root: Schema) -> object:
    found: object = root
    for key in pointer.split("/", _MAX_DEPTH)[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found
