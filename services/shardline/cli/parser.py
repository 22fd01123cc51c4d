"""Reads flags and their variables by llama-server's rules, which differ from argparse's own."""

import argparse
import difflib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline.cli.values import boolean

# What the user gave, by `Flag.key`. Defaults live with the settings that the keys name.
Options = dict[str, Any]
IGNORED = "ignored"  # the key that collects the names of flags with no effect
HELP_FLAGS = ("-h", "--help", "--usage")
_PREFIX = "LLAMA_ARG_"


class UsageError(Exception):
    """The message is whole, and meant for the user."""


@dataclass(frozen=True)
class Flag:
    spellings: str  # separated by spaces
    key: str
    help: str | None = None  # None hides it
    value: str | None = None  # its name in the help; None makes the flag a switch
    parse: Callable[[str], Any] = boolean  # raises ValueError with what it expects
    variable: str = ""  # or several, the newest name last
    implied: str | None = None  # the value of the bare flag, which is "on" for a switch
    repeats: bool = False  # `parse` gives tuples, and they add up
    negatable: bool = False

    @property
    def names(self) -> list[str]:
        return self.spellings.split()

    @property
    def variables(self) -> list[str]:
        return self.variable.split()


Groups = Mapping[str, Sequence[Flag]]


def parse(groups: Groups, arguments: Sequence[str], environment: Mapping[str, str]) -> Options:
    """A later flag beats an earlier one, and any flag beats a variable, unless they add up."""
    flags = [flag for group in groups.values() for flag in group]
    given = list(_given(flags, arguments))
    taken = {flag.key for flag, _, _ in given if not flag.repeats} - {IGNORED}
    inherited = [each for each in _inherited(flags, environment) if each[0].key not in taken]
    options: Options = {}
    for flag, name, text in given + inherited:
        try:
            value = flag.parse(text)
        except ValueError as error:
            raise UsageError(f"{name}: {error}") from None
        if flag.key == IGNORED:
            options.setdefault(IGNORED, []).append(name)
        else:
            options[flag.key] = options.get(flag.key, ()) + value if flag.repeats else value
    return options


def unread_variables(groups: Groups, environment: Mapping[str, str]) -> list[str]:
    """Those meant for llama-server that no flag here takes."""
    flags = [flag for group in groups.values() for flag in group]
    read = {name for _, name, _ in _inherited(flags, environment)}
    meant = (name for name, text in environment.items() if text and name.startswith(_PREFIX))
    return sorted(set(meant) - read)


def _inherited(
    flags: Sequence[Flag], environment: Mapping[str, str]
) -> Iterator[tuple[Flag, str, str]]:
    for flag in flags:
        for name in flag.variables:
            if text := environment.get(name):
                yield flag, name, text
            # To llama-server, LLAMA_ARG_NO_X with any value turns the switch LLAMA_ARG_X off.
            negation = name.replace(_PREFIX, f"{_PREFIX}NO_")
            if flag.negatable and negation in environment:
                yield flag, negation, "off"


def _given(flags: Sequence[Flag], arguments: Sequence[str]) -> Iterator[tuple[Flag, str, str]]:
    """Each flag, with its spelling and value. Flags are whole words; values may start with `-`."""
    by_name = {name: flag for flag in flags for name in flag.names}
    rest = deque(arguments)
    while rest:
        name, equals, text = rest.popleft().partition("=")
        if name.startswith("--"):
            name = name.replace("_", "-")
        flag = by_name.get(name)
        if flag is None:
            raise UsageError(_unknown(name, list(by_name)))
        if equals:
            yield flag, name, text
        elif flag.value and rest and not (flag.implied and rest[0].startswith("-")):
            yield flag, name, rest.popleft()
        elif flag.implied or not flag.value:
            yield flag, name, flag.implied or "on"
        else:
            raise UsageError(f"{name} needs a value.")


def _unknown(name: str, known: Sequence[str]) -> str:
    if not name.startswith("-"):
        return f"{name!r} follows no flag that takes a value. A model file goes after -m."
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f"unknown flag {name}. " + (f"Did you mean {close[0]}?" if close else "See --help.")


def format_help(usage: str, description: str, groups: Groups) -> str:
    parser = argparse.ArgumentParser(usage=usage, description=description, add_help=False)
    for title, flags in groups.items():
        section = parser.add_argument_group(title)
        for flag in (flag for flag in flags if flag.help):
            label = " ".join(filter(None, [", ".join(flag.names), flag.value]))
            variable = f" [{', '.join(flag.variables)}]" if flag.variable else ""
            section.add_argument(flag.key, metavar=label, help=f"{flag.help}{variable}")
    return parser.format_help()
