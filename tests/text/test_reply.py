"""Thinking and tool calls are parsed rightly, and alike however the text is cut."""

import json
import random

import pytest

from shardline.gateway.text.parsing.reply import Markup, ReplyParser
from shardline.gateway.text.parsing.stops import StopStrings, StopTable
from shardline.gateway.text.tool_formats import GLM_TAGS, LLAMA_JSON, QWEN_JSON, QWEN_TAGS
from tests.support.pieces import cut

PROPERTIES = {
    "path": {"type": "string"},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "lines": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "mode": {"$ref": "#/$defs/mode"},
}
TOOLS = {"edit": {"properties": PROPERTIES, "$defs": {"mode": {"enum": ["1", "2"]}}}, "ls": {}}
FORMATS = {"qwen": QWEN_JSON, "llama": LLAMA_JSON, "coder": QWEN_TAGS, "glm": GLM_TAGS}
AWKWARD = ['"', "\\", "}", "{", "<", "</", "\n", " ", "é🙂", "12", "true", "<tool_call>", "word"]


def spell(spelling, name, arguments):
    """A call as each family's template writes it."""
    bare = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    if spelling is LLAMA_JSON:
        return json.dumps({"name": name, "parameters": arguments})
    if spelling is QWEN_JSON:
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    if spelling is QWEN_TAGS:
        body = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in bare.items())
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    body = "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in bare.items())
    return f"<tool_call>{name}{body}</tool_call>"


def parse(chunks, markup, stops=()):
    """The reasoning, the content, and each call's name and arguments."""
    parser, stopper, pieces = ReplyParser(markup), StopStrings(StopTable(stops)), []
    for chunk in chunks:
        parser.feed(stopper.feed(chunk))
        pieces += parser.take()
        if stopper.matched:
            break
    parser.feed(stopper.flush(), last=True)
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in pieces + parser.take():
        if kind == "call":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls


def with_tools(name, thinking="possible", **more):
    return Markup(thinking, tool_format=FORMATS[name], tools=TOOLS, **more)


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_model_spells_is_read_back_under_any_split(name):
    rng = random.Random(name)
    for _ in range(150):
        values = {
            "path": "".join(rng.choices(AWKWARD, k=rng.randrange(6))),
            "count": rng.randrange(-5, 500),
            "force": rng.random() < 0.5,
            "lines": [{"a": "]</"}, 2],
            "note": rng.choice([None, "7"]),
            "mode": "1",
        }
        calls = [
            ("edit", dict(rng.sample(sorted(values.items()), rng.randrange(7))))
            for _ in range(rng.randrange(3))
        ]
        thought = rng.choice(["", "a < b\n\nso </thin"])
        content = "" if calls and name == "llama" else rng.choice(["", "Use <tool> a\n\nb"])
        opened = rng.random() < 0.5
        text = "\n".join(filter(None, [content, *(spell(FORMATS[name], *call) for call in calls)]))
        if thought or opened:
            text = f"{'' if opened else '<think>'}\n{thought}\n</think>\n\n{text}"
        got = parse(cut(text, rng), with_tools(name, "open" if opened else "possible"))
        assert got[:2] == (thought, content), text
        assert [(tool, json.loads(arguments)) for tool, arguments in got[2]] == calls, text


@pytest.mark.parametrize("name", FORMATS)
def test_streamed_and_whole_agree_on_broken_markup_and_stop_strings(name):
    rng = random.Random(name)
    call = spell(FORMATS[name], "edit", {"path": 'a"\n', "count": 1})
    tags = ["<think>", "</think>", "</tool_call>", "<function=", "</parameter>", "<arg_key>", ";"]
    for _ in range(600):
        parts = [*AWKWARD, *tags, call, call, *cut(call, rng)[:5], call[: rng.randrange(len(call))]]
        text = "".join(rng.choices(parts, k=rng.randrange(1, 9)))
        starts = [rng.randrange(len(text) + 1) for _ in range(rng.randrange(3))]
        stops = [
            text[at : at + rng.randrange(1, 9)] + rng.choice(["", "#"]) or "#" for at in starts
        ]
        markup = with_tools(
            name,
            rng.choice(["open", "possible", "over"]),
            reasoning_format=rng.choice(["auto", "none", "deepseek-legacy"]),
            parallel_calls=rng.random() < 0.8,
        )
        whole = parse([text], markup, stops)
        assert parse(cut(text, rng), markup, stops) == whole, (text, stops)
        assert parse(text, markup, stops) == whole, (text, stops)


@pytest.mark.parametrize("name", ["qwen", "coder", "glm"])
def test_a_call_that_is_cut_anywhere_leaves_nothing_in_the_content(name):
    text = "Now.\n" + spell(FORMATS[name], "edit", {"path": "a", "count": 1})
    for end in range(len("Now.\n<tool_call>"), len(text)):
        assert parse(text[:end], with_tools(name))[1] == "Now.", text[:end]


@pytest.mark.parametrize(("name", "tag"), [("coder", "</parameter>"), ("glm", "</arg_value>")])
def test_stray_text_between_arguments_does_not_end_the_call(name, tag):
    text = spell(FORMATS[name], "edit", {"path": "a", "count": 1}).replace(tag, f"{tag},{tag}")
    assert parse(text, with_tools(name)) == ("", "", [("edit", '{"path": "a", "count": 1}')])


def test_the_stop_string_that_is_completed_first_wins():
    assert parse(["xabcd"], Markup(), ["abcd", "bc"])[1] == "xa"
    assert parse(["xaab"], Markup(), ["ab"])[1] == "xa"


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (
            "qwen",
            '<tool_call>{"arguments": {"a": 1}, "name": "ls"}</tool_call>',
            "",
            [("ls", '{"a": 1}')],
        ),
        ("qwen", '<tool_call>{"name": "ls"}</tool_call>', "", [("ls", "{}")]),
        ("qwen", '<tool_call>{"name": "ls", "arguments": "{}"}', "", [("ls", "{}")]),
        ("qwen", "<tool_call>no JSON</tool_call>", "no JSON", []),
        (
            "llama",
            '{"name": "Ada", "parameters": {}} ok',
            '{"name": "Ada", "parameters": {}} ok',
            [],
        ),
        (
            "llama",
            '{"type": "function", "name": "ls", "parameters": {}}; {"name": "ls"}',
            "",
            [("ls", "{}")] * 2,
        ),
        ("coder", "Now.\n<function=ls>\n</function>\n</tool_call>", "Now.", [("ls", "{}")]),
        (
            "coder",
            "<function=edit><parameter=force>True</parameter>",
            "",
            [("edit", '{"force": true}')],
        ),
        (
            "coder",
            "<function=edit><parameter=count>many</parameter>",
            "",
            [("edit", '{"count": "many"}')],
        ),
        ("coder", "<function=edit>\n<parameter=path>\n/ho", "", [("edit", '{"path": "/ho')]),
        (
            "glm",
            "<tool_call>ls\n<arg_key>x</arg_key>\n<arg_value>[1]</arg_value>\n</tool_call>",
            "",
            [("ls", '{"x": [1]}')],
        ),
    ],
)
def test_calls_as_models_really_write_them(name, text, content, calls):
    assert parse([text], with_tools(name)) == ("", content, calls)


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_before_the_call_is_complete(name):
    text = spell(FORMATS[name], "edit", {"path": "a long file"})
    parser = ReplyParser(with_tools(name))
    parser.feed(text[: text.index("file")])
    assert parser.take() == [("call", "edit"), ("arguments", '{"path": "a long ')]


@pytest.mark.parametrize(
    ("style", "reasoning", "content"),
    [
        ("deepseek", "hm", "Yes"),
        ("none", "", "<think>hm</think> Yes"),
        ("deepseek-legacy", "hm", "<think>hm</think> Yes"),
    ],
)
def test_reasoning_formats(style, reasoning, content):
    assert parse(["hm</think> Yes"], Markup("open", style)) == (reasoning, content, [])
