"""The outside programs that these tests run."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.support.server import ROOT

CHART = ROOT / "helm/shardline"
DEPLOY = ROOT / "deploy"
_FOLDERS = [ROOT / ".tools/deploy/bin", ROOT / ".tools/uv/bin", os.environ["PATH"], "/usr/sbin"]
_PATH = os.pathsep.join(map(str, _FOLDERS))


def tool(name):
    return shutil.which(name, path=_PATH) or pytest.skip(
        f"needs {name}, which tests/deploy/install-tools.sh installs"
    )


class Refused(Exception):
    """A program failed. This holds what it printed."""


def run(name, *arguments, **options):
    command = [tool(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def render(example=None, **values):
    files = ["--values", CHART / "examples" / f"{example}.yaml"] if example else []
    command = ("template", "llm", CHART, "--namespace=ai", "--kube-version=1.30.0", *files)
    return list(yaml.safe_load_all(run("helm", *command, "--values=-", input=json.dumps(values))))


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def edited(path, replacements):
    """A shipped file's text, with the addresses of a test."""
    text = path.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text
