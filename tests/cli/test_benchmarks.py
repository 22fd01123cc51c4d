"""Benchmarks that stand in for parts of the product still fit the rest. No figure is judged."""

import subprocess
import sys

from benchmarks.ceiling import idle_server
from benchmarks.samplers import CASES
from tests.fleet.client import complete


def test_the_idle_stage_serves_without_drafts():
    with idle_server() as server:
        reply = complete(server, [1, 2, 3], 40).json()
    assert reply["tokens_predicted"] == 40 and not reply["timings"].get("draft_n")


def test_every_sampler_is_timed():
    command = sys.executable, "-m", "benchmarks.samplers", "cpu"
    sizes = "--vocabulary", "512", "--context", "64"
    _, *lines = subprocess.check_output([*command, *sizes], text=True).splitlines()
    assert [line.rsplit(maxsplit=2)[0] for line in lines] == list(CASES)
