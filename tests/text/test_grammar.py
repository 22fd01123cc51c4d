"""Grammars allow what they should, and whatever they allow the reply parser can read."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher

from shardline.engine.grammar import Vocabulary, build_tokenizer
from shardline.gateway.text import references
from shardline.gateway.text.chat import Tool
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.grammar import Calls, Shape, build_grammar
from shardline.gateway.text.parsing.reply import Markup
from tests.text.test_reply import FORMATS, parse, spell

END = 256
WHOLE_TAGS = [b"</think>", b"<tool_call>", b"</parameter>", b"</arg_value>"]
PIECES = [*(bytes([byte]) for byte in range(256)), b"<end>", *WHOLE_TAGS]
TOKENIZER = build_tokenizer(Vocabulary(PIECES, frozenset([END]), [END]))
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"flag": {"type": "boolean"}},
}
TOOLS = [Tool("weather", "", SCHEMA), Tool("now", "", {})]


def accepts(grammar, text):
    matcher = LLMatcher(TOKENIZER, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sample(grammar, rng):
    """A random reply of ASCII, which takes a closing tag or quote often enough to end."""
    matcher, text = LLMatcher(TOKENIZER, grammar, log_level=0), b""
    while not matcher.is_stopped():
        bias = matcher.compute_logit_bias()
        allowed = [t for t in (10, *range(32, 127), *range(END, len(PIECES))) if bias[t]]
        weights = [20 if t in (10, 34) or t >= END else 1 for t in allowed]
        [token] = rng.choices(allowed, weights)
        matcher.consume_token(token)
        text += PIECES[token] if token != END else b""
    assert not matcher.is_error(), matcher.get_error()
    return text.decode()


@pytest.mark.parametrize("name", FORMATS)
def test_a_required_call_is_spelled_as_the_template_spells_it(name):
    spelling = FORMATS[name]
    grammar = build_grammar(None, Calls(TOOLS, spelling, parallel=True), "over")
    call = spell(spelling, "weather", {"city": "a <b>\nc", "days": 3, "flags": [True, False]})
    assert accepts(grammar, call)
    assert accepts(grammar, spell(spelling, "now", {}))
    assert accepts(grammar, call + ("" if name == "glm" else "\n") + call) == (name != "llama")
    assert not accepts(grammar, "Hello")
    assert not accepts(grammar, spell(spelling, "other", {}))
    assert not accepts(grammar, spell(spelling, "weather", {"city": "a"}))
    assert not accepts(grammar, spell(spelling, "weather", {"city": "a", "days": 30}))


@pytest.mark.parametrize("name", FORMATS)
def test_any_reply_within_the_grammar_parses_to_a_valid_call(name):
    rng = random.Random(name)
    grammar = build_grammar(None, Calls(TOOLS[:1], FORMATS[name], parallel=False), "open")
    markup = Markup("open", tool_format=FORMATS[name], tools={"weather": SCHEMA})
    for _ in range(25):
        text = sample(grammar, rng)
        _, content, [(tool, arguments)] = parse([text], markup)
        assert (content, tool) == ("", "weather"), text
        jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.mark.parametrize(
    ("lead", "allowed"),
    [
        ("over", {""}),
        ("closed", {"", "\n\n"}),
        ("open", {"a</think>\n\n", "<think>a</think>"}),
        ("possible", {"", "<think>a</think>"}),
    ],
)
@pytest.mark.parametrize(
    ("source", "answer"), [('root ::= "y" [0-9]+', "y12"), ({"type": "array"}, "[1]")]
)
def test_the_shape_starts_after_the_thinking(lead, allowed, source, answer):
    grammar = build_grammar(Shape("field", source), None, lead)
    for before in "", "\n\n", "a</think>\n\n", "<think>a</think>":
        assert accepts(grammar, before + answer) == (before in allowed), before
        assert not accepts(grammar, before + "no")


def test_json_may_be_indented_but_cannot_stall_in_white_space():
    grammar = build_grammar(Shape("field", {"type": "object"}), None, "over")
    assert accepts(grammar, json.dumps({"a": [{"b": "é"}]}, indent=4, ensure_ascii=False))
    assert not accepts(grammar, "{" + " " * 200 + "}")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats"),
        ('root ::= start "b"\nstart ::= "a" start?', "aab"),
        ('root ::= a A\na ::= "root"{2}\nA ::= [a#"]', "rootroot#"),
        ('# a "comment\r\nroot ::= x "b"\r\n\r\nx ::= "a"\r\n', "ab"),
    ],
)
def test_gbnf_means_what_it_means_in_llama_cpp(source, text):
    grammar = build_grammar(Shape("grammar", source), None, "over")
    assert accepts(grammar, text)
    assert not accepts(grammar, text + "!")


def test_a_chain_is_measured_by_its_longest_path_and_ends_at_a_circle(monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        links = {i: rng.sample(range(i + 1, 9), min(8 - i, rng.randrange(3))) for i in range(9)}

        def longest(name, links=links):
            return max((1 + longest(target) for target in links[name]), default=0)

        circular = {name: [0, name, *targets] for name, targets in links.items()}
        monkeypatch.setattr(references, "MAX_CHAIN", longest(0))
        references.check_chains(0, circular.get, "field")
        monkeypatch.setattr(references, "MAX_CHAIN", longest(0) - 1)
        with pytest.raises(RequestError, match=f"a chain of {longest(0)} references"):
            references.check_chains(0, circular.get, "field")
