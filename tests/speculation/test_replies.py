"""What a client gets with drafts and without."""

import re

import pytest
from gguf import GGMLQuantizationType as Q

from tests.support import threaded
from tests.support.models import write_model
from tests.support.server import Server


@pytest.mark.parametrize("device", ["none", pytest.param("CUDA0", marks=pytest.mark.gpu)])
def test_several_choices_end_at_the_same_stop_strings(device, tmp_path):
    path = write_model(tmp_path / "model.gguf", kind=Q.Q8_0)
    # Two letters, with one so much likelier that n-grams are mostly right.
    body = {"prompt": "aaaaaaaa", "max_tokens": 200, "n": 3, "seed": 4, "temperature": 10}
    body |= {"min_p": 0, "top_p": 1, "top_k": 2, "logit_bias": [["a", 100], ["b", 70]]}

    def ask(*flags):
        with Server("-m", path, "-dev", device, *flags, command=threaded.COMMAND) as server:
            replies = [
                server.client.post("/v1/completions", json=body | {"stop": [stop]}).json()
                for stop in ("baab", "a" * 21, "ba")
            ]
            metrics = server.client.get("/metrics").text
        return replies, re.search(r"^llamacpp:\w+accepted_tokens_total (.*)", metrics, re.M)

    (got, accepted), (expected, _) = ask(), ask("--spec-type", "none")
    assert float(accepted[1]) > 20
    for one, other in zip(got, expected, strict=True):
        assert one["choices"] == other["choices"]
        assert one["usage"]["completion_tokens"] == other["usage"]["completion_tokens"]
    choices = [choice for reply in got for choice in reply["choices"]]
    assert len({choice["text"] for choice in choices}) > 3
    assert sum(choice["finish_reason"] == "stop" for choice in choices) > 4
