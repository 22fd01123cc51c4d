"""The chart against a real API server."""

import base64

import pytest

from tests.deploy.tools import CHART, Refused

EXAMPLES = sorted(path.stem for path in CHART.glob("examples/*.yaml"))


def dry_run(release, *flags):
    manifests = release.helm("template", *flags)
    release.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f-", input=manifests)


def templates(release):
    """Those of the pools."""
    found = [each["spec"]["template"] for each in release.get("deployments,statefulsets")]
    return [each for each in found if "shardline/pool" in each["metadata"]["labels"]]


def selected(pods, labels):
    return {
        pod["metadata"]["name"].removeprefix("llm-shardline-")
        for pod in pods
        if labels.items() <= pod["metadata"]["labels"].items()
    }


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_installs_and_upgrades_under_restricted(cluster, example):
    release = cluster.release(example)
    dry_run(release)
    release.helm("install")
    assert release.pods()
    secret = release.secret()
    release.helm("upgrade", "--set=image.tag=next")
    assert all(":next-" in each["spec"]["containers"][0]["image"] for each in templates(release))
    assert release.secret() == secret


def test_the_dry_run_notices_a_violation(cluster):
    with pytest.raises(Refused, match="restricted"):
        dry_run(cluster.release("cpu"), "--set=podSecurityContext.runAsNonRoot=false")


def test_secrets_survive_and_only_a_new_one_restarts_pods(cluster):
    release = cluster.release("cpu")
    release.helm("install", "--set=auth.hubToken=hf_secret")
    secret, before = release.secret(), templates(release)
    assert set(secret) == {"api-key", "hub-token", "ray-token"}

    release.helm("upgrade", "--reset-values")
    assert (release.secret(), templates(release)) == (secret, before)

    release.helm("upgrade", "--set=auth.apiKey=new")
    assert release.secret() == secret | {"api-key": base64.b64encode(b"new").decode()}
    assert templates(release) != before


def test_groups_are_closed_to_each_other_and_only_servers_get_requests(cluster):
    release = cluster.release("multi-node")
    release.helm("install", "--set=pools.pipeline.replicas=2")
    pods = release.pods()
    groups = [{f"pipeline-{index}", f"pipeline-rank1-{index}"} for index in range(2)]

    everyone, *inner = (policy["spec"] for policy in release.get("networkpolicies"))
    assert selected(pods, everyone["podSelector"]["matchLabels"]) == groups[0] | groups[1]
    assert everyone["ingress"] == [{"ports": [{"port": 8080, "protocol": "TCP"}]}]
    for policy, group in zip(inner, groups, strict=True):
        assert selected(pods, policy["podSelector"]["matchLabels"]) == group
        assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]

    api, headless = (service["spec"] for service in release.get("services"))
    assert selected(pods, api["selector"]) == {"pipeline-0", "pipeline-1"}
    [budget] = release.get("poddisruptionbudgets")
    for labels in (headless["selector"], budget["spec"]["selector"]["matchLabels"]):
        assert selected(pods, labels) == groups[0] | groups[1]


def test_an_upgrade_leaves_an_autoscaled_pool_its_size(cluster):
    release = cluster.release("production")
    release.helm("install")
    release.kubectl("scale", "deployment/llm-shardline-h100", "--replicas=5")
    release.helm("upgrade", "--set=image.tag=next")
    assert [each["spec"]["replicas"] for each in release.get("deployments")] == [5, 2, 1]


def test_an_upgrade_neither_adds_nor_removes_the_router_unasked(cluster):
    def has_router(*flags):
        release.helm(*flags)
        return "haproxy" in str(release.get("deployments"))

    release = cluster.release("production")
    assert not has_router("install", "--set=ingress.router.enabled=false")
    assert not has_router("upgrade", "--reset-values")
    assert has_router("upgrade", "--set=ingress.router.enabled=true")
    assert has_router("upgrade", "--reset-values")
