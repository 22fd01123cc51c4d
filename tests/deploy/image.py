"""Follows the Dockerfile without a container engine, with a folder in place of /opt."""

import os
import shlex
import shutil
import sys
from string import Template

from tests.deploy.tools import DEPLOY, ROOT, run

# These would change the machine itself.
_SYSTEM_COMMANDS = ("apt-get", "groupadd")


def stages():
    """The instructions of each stage, as (verb, rest)."""
    found, current = {}, []
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        verb, _, rest = line.partition(" ")
        if verb == "FROM":
            current = found[rest.split()[-1]] = []
        elif verb.isupper():
            current.append((verb, rest))
    return found


def build(folder):
    """Installs the CPU variant, and returns the image's environment."""
    context = _context(folder / "context")
    # The Python that runs the tests stands in for the base image's.
    outside = os.environ | {"VARIANT": "cpu", "UV_PYTHON": os.path.realpath(sys.executable)}
    for stage in ("uv", "build", "final"):
        env, cwd = {"PATH": os.environ["PATH"]}, folder
        for verb, rest in stages()["cpu"] + stages()[stage]:
            rest = rest.replace("/opt/", f"{folder}/")
            if verb == "ENV":
                env |= (word.split("=", 1) for word in shlex.split(Template(rest).substitute(env)))
            elif verb == "WORKDIR" and stage == "build":
                cwd = folder / rest
                cwd.mkdir()
            elif verb == "COPY" and not rest.startswith("--from"):
                *sources, target = rest.split()
                run("cp", "-r", *sources, cwd / target, cwd=context)
            elif verb == "RUN" and not rest.startswith(_SYSTEM_COMMANDS):
                run("sh", "-c", rest, cwd=cwd, env=env | outside)
    # The final stage takes only this.
    for each in set(folder.iterdir()) - {folder / "shardline"}:
        shutil.rmtree(each)
    return env


def _context(folder):
    lines = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    folder.mkdir()
    run("cp", "-r", *(line[1:] for line in lines if line.startswith("!")), folder, cwd=ROOT)
    ignored = [path for line in lines if line.startswith("**") for path in folder.glob(line)]
    run("rm", "-rf", *ignored)
    return folder
