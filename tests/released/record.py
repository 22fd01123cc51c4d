"""`python -m tests.released.record NAME` records this checkout as a release, in a new folder."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released import surface
from tests.support.hub import Hub, llama_repository
from tests.support.server import SHARDLINE


def convert(home, archive):
    """Keep a hub cache without its safetensors, so that nothing can convert them again."""
    hub = Hub(home)
    hub.repositories[surface.REPOSITORY] = llama_repository()
    command = [*SHARDLINE, "inspect", "-hf", surface.REPOSITORY]
    subprocess.run(command, env=hub.environment, check=True)
    hub.stop()
    next(home.rglob("model.safetensors")).write_bytes(b"")
    with tarfile.open(archive, "w:xz") as tar:
        for name in ("hub", "assets"):
            tar.add(home / name, name)


def record(release, scratch):
    release.mkdir()
    convert(scratch / "converted", release / "cache.tar.xz")
    names = surface.command_line(scratch) | surface.other_variables() | surface.chart_values()
    names |= surface.replies(scratch)
    with surface.serving(release / "cache.tar.xz", scratch / "served") as server:
        names |= surface.routes(server.client) | surface.metrics(server.client)
        (release / "scores.json").write_text(json.dumps(surface.scores(server.client)) + "\n")
    lines = (f"{json.dumps(name)}: {json.dumps(sorted(names[name]))}" for name in sorted(names))
    (release / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        record(Path(__file__).parent / sys.argv[1], Path(scratch))
