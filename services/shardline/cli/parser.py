"""Reads flags and their variables by llama-server's rules, which differ from argparse's own."""

import argparse
import difflib
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline.cli.values import NoEffect, boolean

# What the user gave, by `Flag.key`. Defaults live with the settings that the keys name.
Options = dict[str, Any]
IGNORED = "ignored"  # the key that collects the names of flags with no effect
GIVEN = "given"  # the key of the keys that the command line sets, which beat a preset's
BESIDE = "beside"  # the key of a projector that was found beside its model
HELP_FLAGS = ("-h", "--help", "--usage")
_PREFIX = "LLAMA_ARG_"
_NEGATION = "LLAMA_ARG_NO_"
_UNPREFIXED = ("MODEL_ENDPOINT", "MTMD_BACKEND_DEVICE")  # llama-server's other variables
_FLAG = re.compile(r"-(?![\d.])")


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
    may_be_empty: bool = False  # otherwise an empty variable counts as unset
    stands_for: str = ""  # other flags, with their values

    @property
    def arity(self) -> int:
        return len((self.value or "").split())

    @property
    def names(self) -> list[str]:
        return self.spellings.split()

    @property
    def variables(self) -> list[str]:
        return self.variable.split()


Groups = Mapping[str, Sequence[Flag]]
_Use = tuple[Flag, str, str]  # with its spelling or variable, and its value


def parse(groups: Groups, arguments: Sequence[str], environment: Mapping[str, str]) -> Options:
    """As `read`, for a line that must have no fault."""
    options, faults = read(groups, arguments, environment)
    if faults:
        raise UsageError("\n".join(faults))
    return options


def read(
    groups: Groups, arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[Options, list[str]]:
    """What the sound flags say, and a message for each of the others.

    A later flag beats an earlier one, and any flag beats a variable, unless they add up.
    """
    options: Options = {}
    faults: list[str] = []
    for flag, name, text in _in_force(groups, arguments, environment, faults):
        try:
            value = flag.parse(text)
        except ValueError as error:
            faults.append(f"{name}: {error}")
            continue
        if isinstance(value, NoEffect):
            options.pop(flag.key, None)
            options.setdefault(IGNORED, []).append(f"{name} ({value.why})" if value.why else name)
        else:
            options[flag.key] = options.get(flag.key, ()) + value if flag.repeats else value
    return options, faults


def unread_variables(
    groups: Groups, arguments: Sequence[str], environment: Mapping[str, str]
) -> list[str]:
    """Those meant for llama-server that no flag here takes, or that a flag beats."""
    taken = {name for _, name, _ in _in_force(groups, arguments, environment, [])}
    meant = {
        name
        for name, text in environment.items()
        if (text and name.startswith("LLAMA_")) or name.startswith(_NEGATION)
    }
    meant.update(filter(environment.get, _UNPREFIXED))
    return sorted(meant - taken - {"LLAMA_CACHE"})  # which `hub.cache` reads


def _in_force(
    groups: Groups, arguments: Sequence[str], environment: Mapping[str, str], faults: list[str]
) -> Iterator[_Use]:
    flags = [flag for group in groups.values() for flag in group]
    taken = set()
    for flag, name, text in _given(flags, arguments, faults):
        yield flag, name, text
        if not flag.repeats:
            taken.add(flag.key)
    yield from _inherited([flag for flag in flags if flag.key not in taken], environment)


def _inherited(flags: Sequence[Flag], environment: Mapping[str, str]) -> Iterator[_Use]:
    for flag in flags:
        for name in flag.variables:
            # To llama-server, LLAMA_ARG_NO_X with any value turns the switch LLAMA_ARG_X off.
            negation = name.replace(_PREFIX, _NEGATION)
            if flag.negatable and negation in environment:
                yield flag, negation, "off"
            elif environment.get(name) or (flag.may_be_empty and name in environment):
                yield flag, name, environment[name]


def _given(flags: Sequence[Flag], arguments: Sequence[str], faults: list[str]) -> Iterator[_Use]:
    """Flags are whole words; values may start with `-`."""
    by_name = {name: flag for flag in flags for name in flag.names}
    rest = deque(arguments)
    while rest:
        name, equals, text = rest.popleft().partition("=")
        if name.startswith("--"):
            name = name.replace("_", "-")
        flag = by_name.get(name)
        if flag is None:
            faults.append(_unknown(name, list(by_name)))
            while rest and not _FLAG.match(rest[0]):
                rest.popleft()  # likely its values, which would each be reported too
        elif flag.stands_for:
            rest.extendleft(reversed(flag.stands_for.split()))
        elif equals:
            yield flag, name, text
        elif flag.arity and len(rest) >= flag.arity and not (flag.implied and _FLAG.match(rest[0])):
            yield flag, name, " ".join(rest.popleft() for _ in range(flag.arity))
        elif flag.implied or not flag.arity:
            yield flag, name, flag.implied or "on"
        else:
            faults.append(f"{name} needs a value.")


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
