"""Grammars for llguidance: the shape that a request asks for, after any thinking."""

import json
from dataclasses import dataclass
from typing import Literal

from shardline.engine.grammar import NO_FORCING
from shardline.gateway.text.chat import Schema, Tool
from shardline.gateway.text.gbnf import translate_gbnf
from shardline.gateway.text.references import check_chains
from shardline.gateway.text.schemas import (
    DEFINITION_KEYS,
    parameter_schemas,
    references,
    schema_types,
)
from shardline.gateway.text.template import THINK_CLOSE, THINK_OPEN, Thinking
from shardline.gateway.text.tool_formats import (
    CALL_CLOSE,
    CALL_OPEN,
    JsonFormat,
    TagFormat,
    ToolFormat,
)

# Some white space is allowed, so that a model may indent, but not so much that it can stall.
_REPLY_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}", "coerce_one_of": True}
# Arguments are spaced as templates print them. A keyword that cannot be enforced is skipped,
# because the user of an agent cannot change its tools' schemas.
_ARGUMENT_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}


@dataclass(frozen=True)
class Shape:
    """The form of a reply's content."""

    field: str  # of the request, for errors
    source: Schema | str  # a JSON Schema, or a GBNF grammar


@dataclass(frozen=True)
class Calls:
    """A reply that consists of calls to these tools."""

    tools: list[Tool]
    spelling: ToolFormat
    parallel: bool


# What may stand before the answer: the rest of a thought, a whole one, the white space that
# follows one, or nothing.
Lead = Thinking | Literal["closed"]
_LEADS: dict[Lead, str] = {
    "open": "thought SPACE?",
    "possible": f'("{THINK_OPEN}" thought SPACE?)?',
    "closed": "SPACE?",
    "over": "",
}
_LEAD_RULES = f'''
thought[lazy]: /(?s:.*)/ "{THINK_CLOSE}"
SPACE: /\\n{{1,2}}/
'''


def json_shape(field: str, schema: Schema | None) -> Shape:
    """No schema, or an empty one, means any object."""
    return Shape(field, schema or {"type": "object"})


def build_grammar(shape: Shape | None, calls: Calls | None, lead: Lead) -> str:
    """A grammar for a reply in either of the given forms. It may still fail to compile."""
    forms = {}
    if shape is not None:
        forms["shape"] = _shape_grammar(shape)
    if calls is not None:
        forms["calls"] = _calls_grammar(calls)
    answer = " | ".join(f"@{name}" for name in forms)
    grammars = {"reply": f"start: {_LEADS[lead]} ({answer}){_LEAD_RULES}{NO_FORCING}", **forms}
    return json.dumps(
        {"grammars": [{"name": name, "lark_grammar": lark} for name, lark in grammars.items()]}
    )


def _shape_grammar(shape: Shape) -> str:
    if isinstance(shape.source, str):
        return translate_gbnf(shape.source, shape.field)
    _check_references(shape.source, shape.field)
    return f"start: {_json_rule(shape.source, _REPLY_OPTIONS)}"


def _calls_grammar(calls: Calls) -> str:
    for tool in calls.tools:
        _check_references(tool.parameters, "tools")
    spelling = calls.spelling
    if isinstance(spelling, JsonFormat):
        bodies = [_json_call(tool, spelling) for tool in calls.tools]
        tagged, padding, rules = spelling.tagged, "\n", []
    else:
        bodies = [_tag_call(tool, spelling) for tool in calls.tools]
        tagged, padding = True, spelling.padding
        rules = [f"text[lazy]: /(?s:.*)/ {_quote(spelling.value_close)}"]
    call = "(" + " | ".join(bodies) + ")"
    if tagged:
        call = f"{_quote(CALL_OPEN + padding)} {call} {_quote(CALL_CLOSE)}"
    more = f" ({_quote(padding)} call)*" if calls.parallel and tagged else ""
    return "\n".join([f"start: call{more}", f"call: {call}", *rules])


def _json_call(tool: Tool, spelling: JsonFormat) -> str:
    head = f'{{"name": {_quote(tool.name)}, "{spelling.arguments_key}": '
    schema = {"type": "object", "additionalProperties": False, **tool.parameters}
    tail = "}\n" if spelling.tagged else "}"
    return f"{_quote(head)} {_json_rule(schema, _ARGUMENT_OPTIONS)} {_quote(tail)}"


def _tag_call(tool: Tool, tags: TagFormat) -> str:
    required = tool.parameters.get("required")
    parts = [_quote(tags.name_open + tool.name + tags.name_close + tags.padding)]
    for key, schema in parameter_schemas(tool.parameters).items():
        opening = _quote(tags.key_open + key + tags.key_close + tags.value_open + tags.padding)
        argument = f"({opening} {_tag_value(schema, tool.parameters, tags)} {_quote(tags.padding)})"
        parts.append(argument if isinstance(required, list) and key in required else argument + "?")
    return " ".join([*parts, _quote(tags.arguments_close + tags.padding)])


def _tag_value(schema: object, root: Schema, tags: TagFormat) -> str:
    """One value and its closing tag."""
    closing = _quote(tags.padding + tags.value_close)
    match schema:
        case {"enum": [*values]} if values:
            spelled = (value if isinstance(value, str) else json.dumps(value) for value in values)
            return f"({' | '.join(map(_quote, spelled))}) {closing}"
        case dict() if "string" not in schema_types(schema, root):
            definitions = {key: root[key] for key in DEFINITION_KEYS if key in root}
            return f"{_json_rule(definitions | schema, _ARGUMENT_OPTIONS)} {closing}"
    return "text"


def _check_references(schema: Schema, field: str) -> None:
    check_chains("#", lambda pointer: references(pointer, schema), field)


def _json_rule(schema: Schema, options: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
