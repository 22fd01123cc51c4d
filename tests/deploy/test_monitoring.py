"""Dashboards and alerts, against a real Prometheus that scrapes real servers."""

import json
import math
import re
import shutil
from contextlib import suppress
from itertools import pairwise

import httpx
import psutil
import pytest
import yaml

from tests.deploy.tools import CHART, DEPLOY, ROOT, edited, free_ports, run, tool
from tests.deploy.traffic import client_of, load
from tests.support.server import Program, wait_for

RULES = yaml.safe_load((CHART / "alerts/shardline.yaml").read_text())["groups"][0]["rules"]
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in CHART.glob("dashboards/*")}
VARIABLES = {"$namespace": ".*", "$job": "shardline", "$instance": ".*", "$__rate_interval": "1m"}
VARIABLES["$model"] = ".*"


class Prometheus(httpx.Client):
    def values(self, query):
        query = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], query)
        reply = self.get("/query", params={"query": query}).raise_for_status()
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

    def has_seen_load(self):
        with suppress(httpx.HTTPError):
            ended = self.values("delta(shardline_request_duration_seconds_count[1m]) > 0")
            return len(ended) == 2


@pytest.fixture(scope="module")
def prometheus(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    config = edited(DEPLOY / "prometheus.yaml", pair.addresses | {"15s": "1s"})
    (folder / "prometheus.yaml").write_text(config)
    shutil.copytree(CHART / "alerts", folder / "alerts")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    files = (f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data")
    with (
        Program(tool("prometheus"), *files, f"--web.listen-address={address}"),
        Prometheus(base_url=f"http://{address}/api/v1", timeout=30, trust_env=False) as client,
    ):
        with load([server.url for server in pair.servers], clients=2):
            wait_for(client.has_seen_load, "scrapes under load")
        yield client


@pytest.mark.parametrize("name", ["service", "pipeline"])
def test_every_query_of_a_dashboard_returns_data(prometheus, name):
    for panel in DASHBOARDS[name]["panels"]:
        assert panel["type"] == "row" or panel["targets"]
        for target in panel.get("targets", []):
            values = prometheus.values(target["expr"])
            assert values and all(map(math.isfinite, values)), panel["title"]
            # Or an `or` could hide a series that is gone. Only GPU stages have launch queues.
            for series in re.findall(r"shardline_(?!stage_launch_queue_scale)\w+", target["expr"]):
                assert prometheus.values(series), series
    for variable in DASHBOARDS[name]["templating"]["list"][1:]:
        assert prometheus.values(re.fullmatch(r"label_values\((.+), \w+\)", variable["query"])[1])


@pytest.mark.parametrize("name", ["service", "pipeline"])
def test_no_panel_covers_another(name):
    places = [panel["gridPos"] for panel in DASHBOARDS[name]["panels"]]
    cells = [
        (at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])
    ]
    assert len(cells) == len(set(cells))


def test_the_alerts_watch_series_that_exist_and_are_quiet(prometheus):
    [group] = prometheus.get("/rules").json()["data"]["groups"]
    assert [rule["name"] for rule in group["rules"]] == [rule["alert"] for rule in RULES]
    for rule in RULES:
        assert not prometheus.values(rule["expr"])
        for selector in re.findall(r'\w+\{job="shardline"', rule["expr"]):
            assert prometheus.values(selector + "}"), selector


def test_a_frozen_stage_shows_as_stalled(pair, prometheus):
    server = pair.servers[0]
    with client_of(server.url) as client:
        stage = psutil.Process(client.get("/cluster").json()["replicas"][0]["stages"][1]["pid"])
    stalled = "shardline_stage_stalled_seconds%s > 1"
    with load([server.url], clients=1):
        stage.suspend()
        try:
            wait_for(lambda: prometheus.values(stalled % '{stage="1"}'), "the stall", 30)
            assert len(prometheus.values(stalled % "")) == 1
        finally:
            stage.resume()


def test_each_alert_fires_and_clears():
    cases = ROOT / "tests/deploy/alerts.yaml"
    run("promtool", "test", "rules", cases)
    checks = [
        c for test in yaml.safe_load(cases.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    for rule in RULES:
        firing = [bool(c.get("exp_alerts")) for c in checks if c["alertname"] == rule["alert"]]
        assert (True, False) in pairwise(firing), rule["alert"]


def test_each_alert_has_a_runbook_entry():
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall("^## (.+)", runbook, re.M) == [rule["alert"] for rule in RULES]
    for rule in RULES:
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"
