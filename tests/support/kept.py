"""Slow results that depend only on their inputs, kept between runs until `make clean`."""

import hashlib
import os
import shutil
from contextlib import contextmanager

from tests.support.server import ROOT


def digest(*inputs):
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


def kept_folder(name, *inputs):
    """A folder for what is made from these inputs. It displaces those of earlier inputs."""
    folder = ROOT / ".tools" / "kept" / name / digest(*inputs)
    folder.mkdir(parents=True, exist_ok=True)
    for other in set(folder.parent.iterdir()) - {folder}:
        shutil.rmtree(other, ignore_errors=True)
    return folder


@contextmanager
def making(path):
    """Yields a path to write to, so that other test processes never see half a file."""
    partial = path.with_name(f"{os.getpid()}-{path.name}")
    yield partial
    partial.replace(path)
