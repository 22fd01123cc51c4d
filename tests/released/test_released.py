"""What each release offered is still there, and what it stored still opens."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def client(release, tmp_path_factory):
    with surface.serving(release / "cache.tar.xz", tmp_path_factory.mktemp("hub")) as server:
        yield server.client


def lost(release, kinds, current):
    """The release's names of these kinds that are gone, or else their details that are."""
    recorded = json.loads((release / "surface.json").read_text())
    names = [name for name in recorded if name.split()[0] in kinds]
    assert names
    gone = {name: "all" for name in names if name not in current}
    less = {name: set(recorded[name]) - current[name] for name in names if name in current}
    return gone | {name: details for name, details in less.items() if details}


def test_flags_and_variables_are_kept(release, tmp_path):
    current = surface.other_variables() | surface.command_line(tmp_path)
    assert lost(release, ("flag", "variable"), current) == {}


def test_chart_values_are_kept(release):
    assert lost(release, ("value",), surface.chart_values()) == {}


def test_routes_fields_and_metrics_are_kept(release, client, tmp_path):
    current = surface.routes(client) | surface.metrics(client) | surface.replies(tmp_path)
    assert lost(release, ("takes", "declares", "gives", "metric"), current) == {}


def test_its_converted_model_opens_and_scores_as_it_did(release, client):
    expected, got = json.loads((release / "scores.json").read_text()), surface.scores(client)
    assert got["tokens"] == expected["tokens"]
    assert got["logprobs"] == pytest.approx(expected["logprobs"], abs=0.05)


def test_a_loss_is_noticed():
    current = surface.chart_values()
    del current["value drainSeconds"]
    current["value image.pullPolicy"].remove("=Never")
    losses = {"value drainSeconds": "all", "value image.pullPolicy": {"=Never"}}
    assert lost(RELEASES[0], ("value",), current) == losses
