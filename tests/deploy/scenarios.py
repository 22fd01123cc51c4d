"""What test_pods.py runs inside fresh user, network and process namespaces."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.deploy.kubelet import Kubelet, base_url
from tests.deploy.tools import run
from tests.support.hub import Hub
from tests.support.models import write_model
from tests.support.server import wait_for

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 400, "ignore_eos": True}


def serve_and_drain(kubelet, server):
    """Returns the stages' devices and nodes."""
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        wait_for(lambda kind=kind: kubelet.probe(server, kind), kind)
    with httpx.Client(base_url=base_url(server, 8080), timeout=120, trust_env=False) as client:
        assert client.post("/v1/chat/completions", json=CHAT).status_code == 401
        client.headers["Authorization"] = f"Bearer {kubelet.secret['api-key']}"
        [replica] = client.get("/cluster").json()["replicas"]
        streamed = CHAT | {"stream": True}
        with client.stream("POST", "/v1/chat/completions", json=streamed) as reply:
            server.descendants()[0].terminate()
            *_, last, done = filter(None, reply.iter_lines())
    assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
    assert server.process.wait(60) == 0
    return [(stage["device"], stage["node"]) for stage in replica["stages"]]


def cpu(kubelet, pods):
    [server] = kubelet.start(pods[0])
    assert serve_and_drain(kubelet, server) == [("CPU", "127.0.0.1")]


def gpu(kubelet, pods):
    [server] = kubelet.start(pods[0])
    assert server.process.wait(120) == 1
    assert "needs a usable GPU" in server.log


def multi_node(kubelet, pods):
    kubelet.network = "fd77::"
    head, server = kubelet.start(pods[0])
    [member] = kubelet.start(pods[1])
    assert not kubelet.probe(member, "readinessProbe")
    wait_for(lambda: kubelet.probe(server, "startupProbe"), "the server")
    assert kubelet.probe(member, "readinessProbe")
    assert serve_and_drain(kubelet, server) == [("CPU", head.ip), ("CPU", member.ip)]


def main(scenario, folder, stack):
    run("ip", "link", "set", "lo", "up")
    given = json.loads((folder / "given.json").read_text())
    (folder / "claims/models").mkdir(parents=True)
    model = write_model(folder / "claims/models/tiny.gguf")
    hub = Hub(folder)
    hub.repositories["test/tiny"] = {"tiny-Q4_K_M.gguf": model.read_bytes()}
    hub.token = "hf_test"
    given["image"]["env"]["HF_ENDPOINT"] = hub.environment["HF_ENDPOINT"]
    scenario(Kubelet(folder, given["image"], given["secret"], stack), given["pods"])


if __name__ == "__main__":
    with ExitStack() as stack:
        main(globals()[sys.argv[1]], Path(sys.argv[2]), stack)
