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


class UsageError(Exception):
    """The message is whole, and meant for the user."""


@dataclass(frozen=True)
class Flag:
    spellings: str  # separated by spaces
    key: str
    help: str | None = None  # None hides it
    value: str | None = None  # its name in the help; None makes the flag a switch
    parse: Callable[[str], Any] = boolean  # raises ValueError with what it expects
    variable: str | None = None
    implied: str | None = None  # the value of the bare flag, which is "on" for a switch
    repeats: bool = False  # `parse` gives tuples, and they add up

    @property
    def names(self) -> list[str]:
        return self.spellings.split()


Groups = Mapping[str, Sequence[Flag]]


def parse(groups: Groups, arguments: Sequence[str], environment: Mapping[str, str]) -> Options:
    """A later flag beats an earlier one, and any flag beats a variable."""
    flags = [flag for group in groups.values() for flag in group]
    given = list(_given(flags, arguments))
    taken = {flag.key for flag, _, _ in given} - {IGNORED}
    inherited = [
        (flag, flag.variable, environment[flag.variable])
        for flag in flags
        if flag.variable and environment.get(flag.variable) and flag.key not in taken
    ]
    options: Options = {}
    for flag, name, text in inherited + given:
        try:
            value = flag.parse(text)
        except ValueError as error:
            raise UsageError(f"{name}: {error}") from None
        if flag.key == IGNORED:
            options.setdefault(IGNORED, []).append(name)
        else:
            options[flag.key] = options.get(flag.key, ()) + value if flag.repeats else value
    return options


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
            variable = f" [{flag.variable}]" if flag.variable else ""
            section.add_argument(flag.key, metavar=label, help=f"{flag.help}{variable}")
    return parser.format_help()
