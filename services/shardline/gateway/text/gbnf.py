"""llama.cpp's grammar language, translated to llguidance's Lark."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.references import check_chains

MAX_GRAMMAR_CHARACTERS = 1 << 18
MAX_RULES = 8192

# A literal, a character class, a comment, a count, or else a rule's name.
_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#[^\r\n]*|\{[^{}]*\}|([\w-]+)')
_DEFINES = re.compile(r"[ \t]*::=")
_NUMBERING = re.compile(r"\br\d+-")


def translate_gbnf(source: str, field: str) -> str:
    """Number the rules, and put a new root above them.

    The converter folds case and reserves "start", so plain names could clash. It also makes a
    greedy lexeme of every rule without recursion, but for the root. Below a new root, a grammar
    without recursion becomes one lexeme, which matches exactly what it does in llama.cpp.
    """
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(field, f"passes the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    rules = _references(source)
    if len(rules) > MAX_RULES:
        raise RequestError(field, f"{len(rules)} rules pass the limit of {MAX_RULES}")
    check_chains("root", lambda name: rules.get(name, ()), field)
    numbers = {"root": 0}

    def number(word: re.Match[str]) -> str:
        name = word[1]
        return f"r{numbers.setdefault(name, len(numbers))}-{name}" if name else word[0]

    try:
        return gbnf_to_lark(f"{_WORD.sub(number, source)}\nroot ::= r0-root\n")
    except MemoryError:
        raise
    except Exception as error:  # The converter raises plain exceptions.
        cause = _NUMBERING.sub("", str(error))
        raise RequestError(field, f"the grammar does not parse: {cause}") from error


def _references(source: str) -> dict[str, list[str]]:
    """The names that each rule uses."""
    rules: dict[str, list[str]] = {}
    used: list[str] = []
    for word in _WORD.finditer(source):
        if word[1] and _DEFINES.match(source, word.end()):
            used = rules[word[1]] = []
        elif word[1]:
            used.append(word[1])
    return rules
