"""Encoders behind a whole server."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from tests.support import threaded
from tests.support.server import SHARDLINE, Server
from tests.support.stacks import scaled, write_bert

DEVICES = ["none", pytest.param("CUDA0", marks=pytest.mark.gpu)]


def serve(model, device):
    command = threaded.COMMAND if device == "none" else SHARDLINE
    return Server("-m", model, "-dev", device, command=command)


def embed(model, device, inputs):
    with serve(model, device) as server:
        [stage] = server.replicas()[0]["stages"]
        assert stage["device"] == device.replace("none", "CPU")
        reply = server.client.post("/v1/embeddings", json={"input": inputs}).raise_for_status()
    return np.array([each["embedding"] for each in reply.json()["data"]])


@pytest.mark.parametrize("device", DEVICES)
def test_a_vector_that_is_not_finite_is_an_error_and_the_server_goes_on(device, tmp_path):
    def edit(tensors):
        """With no epsilon, the norm of a row of zeros is 0 / 0. A GPU refuses infinite weights."""
        tensors["token_embd.weight"][2][7] = tensors["position_embd.weight"][2][1] = 0

    metadata = {"bert.attention.layer_norm_epsilon": 0.0}
    model = write_bert(tmp_path / "m.gguf", Q.F32, metadata, edit, blocks=1, types=0, labels=0)
    with serve(model, device) as server:
        for path in "/v1/embeddings", "/embedding":
            reply = server.client.post(path, json={"input": [[1, 2], [3, 7]]})
            assert reply.status_code == 500 and "not finite" in reply.json()["error"]["message"]
        [sound] = server.client.post("/embedding", json={"input": [1, 2]}).json()
    assert np.linalg.norm(sound["embedding"]) == pytest.approx(1)


@pytest.mark.gpu
def test_a_gpu_s_vectors_are_the_cpu_s_though_activations_pass_f16(tmp_path):
    edit = scaled({"blk.0.ffn_up.weight": 1e5})
    model, rng = (
        write_bert(tmp_path / "m.gguf", Q.F32, edit=edit, labels=0),
        np.random.default_rng(0),
    )
    inputs = [rng.integers(0, 512, size).tolist() for size in [1, 320, *rng.integers(1, 80, 200)]]
    gpu, cpu = (embed(model, device, inputs) for device in ("CUDA0", "none"))
    assert (gpu * cpu).sum(1).min() > 0.9995


@pytest.mark.gpu
def test_minilm_on_a_gpu_agrees_with_the_cpu_and_with_transformers(shared):
    folder = shared / "conformance/encoders"
    cases = json.loads((folder / "encoders.json").read_text())["all-MiniLM-L6-v2"]
    model, texts = folder / "all-MiniLM-L6-v2-q8_0.gguf", [case["text"] for case in cases]
    gpu, cpu = (embed(model, device, texts) for device in ("CUDA0", "none"))
    expected = np.array([case["embedding"] for case in cases])
    assert (gpu * cpu).sum(1).min() > 0.9995
    assert ((gpu * expected).sum(1) / np.linalg.norm(expected, axis=1)).min() >= 0.998
