"""The entry point: picks the command and reads its flags."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from shardline.cli import flags
from shardline.cli.parser import (
    HELP_FLAGS,
    IGNORED,
    Groups,
    UsageError,
    format_help,
    parse,
    unread_variables,
)
from shardline.cli.running import run

INTERRUPTED = 130


@dataclass(frozen=True)
class Command:
    usage: str
    summary: str
    groups: Groups


_WITH_MODEL = "(-m FILE | -hf USER/REPO[:QUANT]) [flags]"
COMMANDS = {
    "serve": Command(_WITH_MODEL, "Serve a model over HTTP.", flags.SERVE),
    "plan": Command(
        _WITH_MODEL, "Show where serve would put a model, without loading it.", flags.SERVE
    ),
    "inspect": Command(
        "(FILE | -hf USER/REPO[:QUANT])",
        "Describe a model file, and say whether it can be served.",
        flags.INSPECT,
    ),
    "node": Command(
        "[--host IP] [--join HOST:PORT] [flags]",
        "Start or join a cluster. All its nodes need the same RAY_AUTH_TOKEN.",
        flags.NODE,
    ),
    "bench": Command(
        "(-m FILE | -hf USER/REPO[:QUANT] | --url URL) [flags]",
        "Measure a model on this machine, or a server that is running.",
        flags.BENCH,
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in HELP_FLAGS:
        print(_overview())
        return 0
    if "--version" in (name, *rest):
        from importlib.metadata import version

        print(f"shardline {version('shardline')}")
        return 0
    if name == "--list-devices":
        name, rest = "plan", [name, *rest]
    if name not in COMMANDS:
        return _fail(f"{name!r} is no command. The commands are {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    if any(flag in rest for flag in HELP_FLAGS):
        print(format_help(f"shardline {name} {command.usage}", command.summary, command.groups))
        return 0
    if name == "inspect" and rest and not rest[0].startswith("-"):
        rest.insert(0, "-m")
    try:
        options = parse(command.groups, rest, os.environ)
    except UsageError as error:
        return _fail(str(error))
    if unread := unread_variables(flags.SERVE, os.environ):
        options.setdefault(IGNORED, []).extend(unread)
    try:
        return run(name, options)
    except KeyboardInterrupt:
        return INTERRUPTED


def _fail(message: str) -> int:
    print(f"shardline: {message}", file=sys.stderr)
    return 1


def _overview() -> str:
    lines = [f"  {name:<9}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: shardline COMMAND [flags]\n",
            "Shardline serves GGUF language models over HTTP.\n",
            *lines,
            "\n`shardline COMMAND --help` lists a command's flags.",
            "`shardline --list-devices` and `shardline --version` need no command.",
        ]
    )
