"""The image's install steps, and the chart's pods run on their result. These need the index."""

import json
import sys

import pytest

from tests.deploy.image import build, stages
from tests.deploy.tools import CHART, ROOT, run, tool
from tests.support.server import Program

pytestmark = pytest.mark.timeout(600)
FROM_HUB = "model.hub=test/tiny,auth.hubToken=hf_test"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    tool("bwrap")
    folder = tmp_path_factory.mktemp("image")
    return {"folder": str(folder), "env": build(folder)}


@pytest.mark.parametrize(
    ("example", "values"),
    [
        ("cpu", FROM_HUB),
        ("gpu", FROM_HUB),
        ("multi-node", "model.file=tiny.gguf,pools.pipeline.gpus=0"),
    ],
    ids=["cpu serves", "gpu fails without one", "multi-node serves over IPv6"],
)
def test_the_pods_of_an_example(cluster, image, tmp_path, example, values):
    release = cluster.release(example)
    release.helm("install", f"--set={values}")
    given = {"image": image, "pods": release.pods(), "secret": release.secret()}
    (tmp_path / "given.json").write_text(json.dumps(given))
    alone = ("unshare", "-rnp", "--kill-child", "--mount-proc")
    scenario = (sys.executable, "-m", "tests.deploy.scenarios", example.replace("-", "_"), tmp_path)
    with Program(*alone, *scenario) as program:
        assert program.process.wait(400) == 0


def test_the_cpu_image_has_no_cuda_and_no_test_tools(image):
    packages = run("sh", "-c", "ls shardline/venv/lib/*/site-packages", cwd=image["folder"]).split()
    assert "shardline" in packages
    assert not [name for name in packages if name.startswith(("cuda", "cupy", "nvidia", "pytest"))]
    assert image["env"]["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert ("USER", "10001:10001") in stages()["final"]


@pytest.mark.parametrize(
    ("variant", "machine"), [("cuda12", "x86_64"), ("cuda13", "x86_64"), ("jetson", "aarch64")]
)
def test_the_lock_has_wheels_for_a_gpu_variant(tmp_path, variant, machine):
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert variant in schema["definitions"]["pool"]["properties"]["variant"]["enum"]
    assert variant in stages()
    plan = run(
        "sh", "-c", '"$@" 2>&1', "-", tool("uv"), "sync", "--dry-run", "--frozen", "--no-dev",
        "--no-install-project", "--no-build", f"--project={ROOT}", f"--extra={variant}",
        f"--python={sys.executable}", f"--python-platform={machine}-manylinux_2_35",
        env={"UV_PROJECT_ENVIRONMENT": str(tmp_path / "venv"), "UV_NO_CACHE": "1"},
    )  # fmt: skip
    assert "cupy" in plan
    assert ("cublas" in plan) == (variant != "jetson")
