"""Pictures and an encoder's inputs outlive a worker of a real server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from gguf import GGMLQuantizationType as Q
from gguf import TokenType

from shardline.gateway.pictures.geometry import Proportional
from tests.fleet.client import Reader, complete, metric, pids, wait_for_replacement
from tests.pictures.drawings import encoded, noise
from tests.support import faulty, synth_gguf
from tests.support.models import write_model
from tests.support.server import Server, wait_for
from tests.support.stacks import write_bert, write_tower


def test_a_picture_is_encoded_again_for_a_stream_that_lost_its_first_stage(tmp_path):
    values, added = synth_gguf.vocabulary(512), [Proportional.placeholder, *Proportional.frame]
    values["tokenizer.ggml.tokens"][-2 - len(added) : -2] = added
    values["tokenizer.ggml.token_type"][-2 - len(added) : -2] = [int(TokenType.CONTROL)] * 3
    model = write_model(tmp_path / "model.gguf", "qwen3vl", kind=Q.F16, metadata=values)
    mmproj = write_tower(tmp_path / "mmproj.gguf", "qwen3vl", output=256)
    flags = "-m", model, "--mmproj", mmproj, "-dev", "CPU,CPU", "-ts", "1,4", "-t", "1"
    with Server(*flags, env={"STEP_SECONDS": "0.01"}, command=faulty.COMMAND) as server:
        marker = server.client.get("/props").json()["media_marker"]
        prompt = {"prompt_string": f"a{marker}b", "multimodal_data": [encoded(noise(48, 32))]}
        expected = complete(server, prompt, 40, presence_penalty=20).json()["tokens"]
        reader, before = Reader(server, prompt, 40, presence_penalty=20), pids(server)
        reader.wait_for_tokens(5)
        os.kill(before[0], signal.SIGKILL)
        reader.join()
        assert reader.tokens == expected and len(set(expected)) > 10
        assert metric(server, "shardline_replays_total") == 1
        wait_for_replacement(server, before, 0)


def test_an_encoder_s_inputs_are_replayed(tmp_path):
    def embed():
        body = {"input": [list(range(1, length)) for length in range(2, 30)]}
        reply = server.client.post("/v1/embeddings", json=body)
        assert reply.status_code == 200, reply.text
        return [each["embedding"] for each in reply.json()["data"]]

    flags = "-m", write_bert(tmp_path / "bert.gguf", labels=0), "-dev", "none", "-t", "1"
    with Server(*flags) as server, ThreadPoolExecutor(1) as thread:
        expected, before = embed(), pids(server)
        os.kill(before[0], signal.SIGSTOP)
        vectors = thread.submit(embed)
        wait_for(lambda: metric(server, "llamacpp:requests_processing"), "a step")
        os.kill(before[0], signal.SIGKILL)
        np.testing.assert_allclose(vectors.result(), expected, atol=1e-5)
        assert metric(server, "shardline_replays_total") > 0
        wait_for_replacement(server, before, 0)
