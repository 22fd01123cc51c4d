"""The Compose file, as Compose itself reads it."""

import json
from pathlib import Path

import yaml

from shardline.cli import flags
from shardline.cli.parser import parse
from tests.deploy.tools import DEPLOY, run


def test_the_services_fit_together():
    config = run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json", env={})
    services = json.loads(config)["services"]
    assert set(services) == {"server-1", "server-2", "balancer", "prometheus", "grafana"}

    server = services["server-1"]
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()
    options = parse(flags.SERVE, server["command"][1:], server["environment"])
    assert options["model"] and options["public_metrics"]

    files = {
        (name, mount["target"]): Path(mount["source"])
        for name, service in services.items()
        for mount in service["volumes"]
        if mount["type"] == "bind"
    }
    assert all(path.exists() for path in files.values())
    [provider] = yaml.safe_load((DEPLOY / "grafana/dashboards.yaml").read_text())["providers"]
    assert (files["grafana", provider["options"]["path"]] / "service.json").is_file()
    assert (files["prometheus", "/etc/prometheus/alerts"] / "shardline.yaml").is_file()
