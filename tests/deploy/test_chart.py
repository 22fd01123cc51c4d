"""What the chart renders, and what it refuses."""

import random
import tomllib

import pytest
import yaml

from shardline.cli import flags
from shardline.cli.parser import parse
from shardline.cli.preset_file import read_presets
from tests.deploy.tools import CHART, ROOT, Refused, render, run


def specs(objects, *kinds):
    return [each["spec"] for each in objects if each["kind"] in kinds]


def pods(objects):
    """Those of the pools."""
    templates = [spec["template"] for spec in specs(objects, "Deployment", "StatefulSet")]
    return [each["spec"] for each in templates if "shardline/pool" in each["metadata"]["labels"]]


def containers(pod):
    return pod.get("initContainers", []) + pod["containers"]


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


@pytest.mark.parametrize("example", [None, *sorted(p.stem for p in CHART.glob("examples/*"))])
def test_every_container_has_valid_flags_and_only_the_gpus_that_it_asks_for(example):
    for pod in pods(render(example)):
        has_gpus = False
        for container in containers(pod):
            gpus = container["resources"].get("limits", {}).get("nvidia.com/gpu")
            has_gpus |= bool(gpus)
            assert variables(container).get("NVIDIA_VISIBLE_DEVICES") == (None if gpus else "void")
            command, *arguments = container["args"]
            options = parse({"serve": flags.SERVE, "node": flags.NODE}[command], arguments, {})
            if command == "serve":
                assert ("--device=gpu" if has_gpus else "--device=none") in arguments
                assert options["port"] == container["ports"][0]["containerPort"]
            assert container["image"].endswith("-cpu") != has_gpus
        assert has_gpus == (example not in (None, "cpu"))


def test_the_drain_fits_the_grace_period():
    head, member = pods(render("multi-node", drainSeconds=900))
    notice, stay = (
        pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] for pod in (head, member)
    )
    assert "--drain-timeout=900" in head["containers"][0]["args"]
    assert notice + 900 <= stay < member["terminationGracePeriodSeconds"]
    assert notice + 900 < head["terminationGracePeriodSeconds"]


def test_each_pool_has_its_own_settings():
    shared, own = ({"name": "A", "value": value} for value in ("shared", "own"))
    h100, l4 = pods(render("production", env=[shared], pools={"l4": {"env": [own]}}))
    assert [pod.get("runtimeClassName") for pod in (h100, l4)] == [None, "nvidia"]
    assert l4["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L4"}
    assert l4["tolerations"][0]["key"] == "nvidia.com/gpu"
    [big], [small] = h100["containers"], l4["containers"]
    assert (big["image"], small["image"]) == ("shardline:0.1.0-cuda13", "shardline:0.1.0-cuda12")
    assert small["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert small["args"][: len(big["args"]) + 2] == [*big["args"], "--parallel", "16"]
    assert (big["env"][-1], small["env"]) == (shared, [*big["env"][:-1], own])


def test_arguments_stay_as_they_were_written():
    pieces = [*"\"'\\\n\t #:-,[]&*!%<é語", "{{ x }}", "$(HF_TOKEN)", "$$", "null", "007", "---"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(200)]
    [pod] = pods(render(args=[1048576, 0.5, *texts]))
    escaped = [text.replace("$", "$$") for text in texts]  # which the kubelet undoes
    assert pod["containers"][0]["args"][-202:] == ["1048576", "0.5", *escaped]


def test_presets_reach_the_server_as_they_were_written(tmp_path):
    flags = {"c": 1048576, "temp": 0.5, "no-slots": True, "alias": "é $(A),[b]", "hf-repo": "a/b"}
    objects = render("several-models", models={"presets": {"a/b:Q8_0": flags}, "max": 0})
    [presets] = [each for each in objects if each["kind"] == "ConfigMap"]
    (tmp_path / "models.ini").write_text(presets["data"]["models.ini"])
    read = read_presets(tmp_path / "models.ini")
    assert not any(each.faults for each in read.values()) and set(read) == {
        "*",
        "small",
        "a/b:Q8_0",
    }
    expected = {"pool_tokens": 1048576, "temperature": 0.5, "slots": False, "model": "a/b"}
    assert (expected | {"aliases": ("é $(A)", "[b]")}).items() <= read["a/b:Q8_0"].options.items()

    [pod] = pods(objects)
    [server] = pod["containers"]
    assert server["args"][1:5] == [
        *("--models-max=0", "--models-dir=/models"),
        *("--models-preset=/presets/models.ini", "--sleep-idle-seconds=900"),
    ]
    assert {"name": "presets", "configMap": {"name": presets["metadata"]["name"]}} in pod["volumes"]
    assert {"name": "presets", "mountPath": "/presets", "readOnly": True} in server["volumeMounts"]


def test_the_nodes_of_several_models_fetch_none_and_older_values_need_no_models():
    head, member = pods(render("several-models", pools={"gpu": {"nodes": 2}}))
    assert head["initContainers"][0]["args"] == member["containers"][0]["args"][:2]
    assert pods(render("gpu", models=None)) == pods(render("gpu"))


def test_zero_replicas_are_not_taken_for_the_default():
    [deployment] = specs(render(pools={"off": {"replicas": 0}}), "Deployment")
    assert deployment["replicas"] == 0


def test_an_existing_secret_is_used_and_renders_the_same_every_time():
    objects = render("production", auth={"existingSecret": "mine"})
    assert objects == render("production", auth={"existingSecret": "mine"})
    assert "Secret" not in {each["kind"] for each in objects}
    key = {"name": "mine", "key": "api-key"}
    assert pods(objects)[0]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"] == key
    assert (
        specs(objects, "ServiceMonitor")[0]["endpoints"][0]["authorization"]["credentials"] == key
    )


def test_keys_can_be_left_out_for_metrics_or_for_all():
    public = render("production", monitoring={"publicMetrics": True})
    assert "--public-metrics" in pods(public)[0]["containers"][0]["args"]
    keyless = render("production", auth={"requireApiKey": False})
    assert "LLAMA_API_KEY" not in variables(pods(keyless)[0]["containers"][0])
    for objects in (public, keyless):
        assert "authorization" not in specs(objects, "ServiceMonitor")[0]["endpoints"][0]


def ingress_of(**ingress):
    """Its annotations, and the pods behind it."""
    objects = render("production", ingress=ingress)
    [found] = [each for each in objects if each["kind"] == "Ingress"]
    name = found["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"]
    [service] = specs([each for each in objects if each["metadata"]["name"] == name], "Service")
    behind = {
        spec["template"]["spec"]["containers"][0]["name"]
        for spec in specs(objects, "Deployment")
        if service["selector"].items() <= spec["template"]["metadata"]["labels"].items()
    }
    return {k.partition("/")[2]: v for k, v in found["metadata"]["annotations"].items()}, behind


def test_the_ingress_streams_and_leaves_the_choice_of_a_pod_to_the_router():
    usual, behind = ingress_of()
    assert usual["proxy-buffering"] == "off" and "upstream-hash-by" not in usual
    assert behind == {"haproxy"}
    assert ingress_of(affinityHeaders=[]) == (usual, {"server"})
    longer = {"nginx.ingress.kubernetes.io/proxy-read-timeout": "7200"}
    assert ingress_of(annotations=longer)[0] == usual | {"proxy-read-timeout": "7200"}


def test_without_the_router_a_retry_hashes_anew():
    headers = ["X-Conversation-Id", "Authorization"]
    annotations, behind = ingress_of(router={"enabled": False}, affinityHeaders=headers)
    key = "$http_x_conversation_id$http_authorization$http_x_api_key$upstream_status"
    assert (annotations["upstream-hash-by"], behind) == (key, {"server"})


@pytest.mark.parametrize(
    ("volume", "added"),
    [
        ({"persistentVolumeClaim": {"claimName": "a"}}, {"readOnly": True}),
        ({"csi": {"driver": "a"}}, {"readOnly": True}),
        ({"persistentVolumeClaim": {"claimName": "a", "readOnly": False}}, {}),
        ({"persistentVolumeClaim": {"claimName": "shardline-cache"}}, {}),  # the cache's too
        ({"image": {"reference": "a"}}, {}),
    ],
)
def test_the_models_volume_is_attached_read_only(volume, added):
    [(kind, source)] = volume.items()
    for pod in pods(render("production", model={"volume": volume, "file": "m.gguf"})):
        assert pod["volumes"][-1] == {"name": "model", kind: source | added}


def test_monitoring_holds_the_plain_files_and_watches_this_release_alone(tmp_path):
    objects = render("production")
    maps = [each["data"] for each in objects if each["kind"] == "ConfigMap"]
    dashboards = [data for data in maps if "haproxy.cfg" not in data]
    files = sorted(CHART.glob("dashboards/*"))
    assert dashboards == [{f"shardline-{path.name}": path.read_text()} for path in files]

    [rules] = specs(objects, "PrometheusRule")
    (tmp_path / "rules.yaml").write_text(yaml.dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    for rule in rules["groups"][0]["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{job="llm-shardline", namespace="ai"')

    [monitor] = specs(objects, "ServiceMonitor")
    services = [each["metadata"] for each in objects if each["kind"] == "Service"]
    wanted = monitor["selector"]["matchLabels"].items()
    [service] = [each for each in services if wanted <= each["labels"].items()]
    assert service["name"] == "llm-shardline"  # which the operator takes as the job's name


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pool": {}}, "'pool' not allowed"),
        ({"model": {"repo": "a/b"}}, "'repo' not allowed"),
        ({"pools": {"a": {"gpu": 1}}}, "'gpu' not allowed"),
        ({"pools": {"a": {"resources": {"limit": {}}}}}, "'limit' not allowed"),
        ({"pools": {"a": {"resources": {"limits": {"memroy": "1Gi"}}}}}, "memroy"),
        ({"pools": {"a": {"tolerations": [{"efect": "NoSchedule"}]}}}, "'efect' not allowed"),
        ({"pools": {"a": {"variant": "cuda"}}}, "variant"),
        ({"pools": {"a": {"gpus": 0.5}}}, "gpus"),
        ({"pools": {"Big_One": {}}}, "Big_One"),
        ({"cache": {"volume": {"claimName": {}}}}, "claimName"),
        ({"auth": {"apiKey": ","}}, "apiKey"),
        ({"model": {"hub": ""}}, "Set model.hub or model.volume"),
        ({"model": {"volume": {"csi": {}}}}, "needs model.file"),
        ({"models": {"dir": "."}}, "folder in model.volume"),
        ({"models": {"presets": {"a": {"alias": "b\n[c]"}}}}, "alias"),
        ({"models": {"presets": {"a": {}}}, "pools": {"a": {"nodes": 2}}}, "through model.volume"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"pools": {"a": {"gpus": 1, "variant": "cpu"}}}, "variant cpu cannot use"),
        ({"pools": {"a": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}}, "pools.a.gpus"),
        ({"pools": {"a": {"nodes": 2, "autoscaling": {"maxReplicas": 2}}}}, "several nodes"),
        ({"pools": {"a": {"replicas": 3, "autoscaling": {"maxReplicas": 2}}}}, "1 to maxReplicas"),
        ({"pools": {"a" * 32: {}}}, "longer than 45"),
        ({"args": ["--port=9000"]}, "sets --port itself"),
        ({"pools": {"a": {"args": ["--drain_timeout", 5]}}}, "use drainSeconds"),
        ({"env": [{"name": "LLAMA_API_KEY", "value": "k"}]}, "use auth.apiKey"),
        ({"auth": {"apiKey": "a,b"}, "monitoring": {"serviceMonitor": True}}, "publicMetrics"),
    ],
)
def test_a_mistake_is_named(values, message):
    with pytest.raises(Refused, match=message):
        render(**values)


def test_the_chart_is_sound_and_of_this_version():
    run("helm", "lint", "--strict", CHART)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_a_projector_reaches_the_server_and_its_nodes():
    for projector, flag in ("p.gguf", "--mmproj=/models/p.gguf"), ("none", "--no-mmproj"):
        for pod in pods(render("multi-node", model={"projector": projector})):
            for container in containers(pod):
                command, *arguments = container["args"]
                parse({"serve": flags.SERVE, "node": flags.NODE}[command], arguments, {})
                assert flag in arguments
    with pytest.raises(Refused, match=r"model\.volume"):
        render(model={"projector": "p.gguf"})
    with pytest.raises(Refused, match="for one model"):
        render("several-models", model={"projector": "p.gguf"})
