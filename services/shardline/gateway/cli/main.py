"""The entry point: picks the command, and ends a user's error with one message and status 1."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from shardline.gateway.cli import flags
from shardline.gateway.cli.parser import (
    HELP_FLAGS,
    IGNORED,
    Groups,
    Options,
    UsageError,
    format_help,
    parse,
)
from shardline.gateway.metrics.logs import configure_logging

log = logging.getLogger(__name__)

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
    try:
        return run(name, options)
    except KeyboardInterrupt:
        return INTERRUPTED


def run(name: str, options: Options) -> int:
    level = logging.DEBUG if options.get("verbose") else logging.INFO
    configure_logging(options.get("log_format", "text"), level)
    if ignored := options.pop(IGNORED, None):
        log.info("These have no effect in Shardline: %s", ", ".join(ignored))
    # The hub's client would otherwise report on this environment, with a request of its own.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

    from shardline.engine.cluster.cluster import ClusterError
    from shardline.engine.placement.errors import PlacementError
    from shardline.gateway.bench.errors import BenchError
    from shardline.gateway.cli import commands
    from shardline.gateway.hub.errors import HubError
    from shardline.model.errors import ModelError

    try:
        return int(getattr(commands, name)(options))
    except (BenchError, ClusterError, HubError, ModelError, PlacementError, UsageError) as error:
        log.error("%s", error)
        return 1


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
