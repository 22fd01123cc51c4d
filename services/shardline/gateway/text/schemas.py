"""What a tool's JSON Schema says about the types of its parameters.

Schemas come from clients unchecked, so whatever is malformed counts as saying nothing.
"""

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


def json_type(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def parameter_schemas(root: Schema) -> dict[str, object]:
    properties = root.get("properties")
    return properties if isinstance(properties, dict) else {}


def schema_types(schema: object, root: Schema) -> frozenset[str]:
    """The JSON types that a value of `schema`, a part of `root`, may have."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_VISITS):
        if not pending:
            return frozenset(types) or ANY_TYPE
        match pending.pop():
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"enum": list(values)}:
                types.update(map(json_type, values))
            case {"const": value}:
                types.add(json_type(value))
            case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
                pending += parts
            case {"$ref": str(pointer)}:
                pending.append(_resolve(pointer, root))
            case _:
                break
    return ANY_TYPE


def _resolve(pointer: str, root: Schema) -> object:
    found: object = root
    for key in pointer.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found
