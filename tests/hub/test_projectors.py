"""`-hf` brings a model's projector: from a repository of GGUF files, or converted."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load

from shardline.hub.cache import cached_models, cached_with_projector
from shardline.hub.choice import choose_projector
from shardline.hub.errors import HubError
from shardline.hub.fetch import fetch_files, fetch_model
from shardline.model.checkpoint import Checkpoint
from tests.support.hub import llama_repository
from tests.support.hub_encoders import WIDTH, smolvlm_repository
from tests.support.oracle import llama_server

FLOATS = ["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"]
FILES = {"m-Q4_K_M.gguf": b"model", "mmproj-m-f16.gguf": b"projector"}


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("m-Q4_K_M.gguf", FLOATS, "mmproj-BF16.gguf"),
        ("m-F32.gguf", FLOATS, "mmproj-F32.gguf"),
        ("m-Q4_K_M.gguf", [*FLOATS, "m.mmproj-Q8_0.gguf"], "m.mmproj-Q8_0.gguf"),
        ("a/m-F32-00001-of-00002.gguf", FLOATS, "mmproj-F32.gguf"),
        ("a/m-F32.gguf", [*FLOATS, "a/mmproj-Q8_0.gguf"], "a/mmproj-Q8_0.gguf"),
        ("a/m-F16.gguf", ["b/mmproj-F16.gguf", "a/b/mmproj-F16.gguf"], None),
        ("m-F16.gguf", ["mmproj.md", "m-Q8_0.gguf"], None),
        ("mmproj-F16.gguf", [], None),
    ],
)
def test_the_nearest_folder_wins_and_then_the_nearest_bit_count(model, others, expected):
    assert choose_projector([model, *others], model) == expected


def test_it_comes_only_when_wanted_and_then_needs_no_hub(hub):
    hub.repositories["user/m"] = FILES
    assert fetch_files("user/m", projector=False).projector is None
    assert fetch_files("user/m", offline=True).projector is None
    assert hub.downloads == ["m-Q4_K_M.gguf"] and cached_with_projector() == set()
    files = fetch_files("user/m")
    assert (files.model.read_bytes(), files.projector.read_bytes()) == (b"model", b"projector")
    assert cached_with_projector() == cached_models().keys() == {"user/m:Q4_K_M"}
    hub.stop()
    assert fetch_files("user/m") == fetch_files("user/m", offline=True) == files
    assert fetch_files("user/m", offline=True, projector=False).projector is None


@pytest.mark.parametrize("failure", ["refused", "full disk"])
def test_the_model_comes_though_its_projector_does_not(hub, failure, monkeypatch, caplog):
    hub.repositories["user/m"] = FILES
    with monkeypatch.context() as patch:
        if failure == "refused":
            patch.setitem(hub.refusals, "mmproj-m-f16.gguf", 403)
        else:  # with room for the model's five bytes
            patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5))
        files = fetch_files("user/m")
    assert (files.model.read_bytes(), files.projector) == (b"model", None)
    assert "will take no pictures, for lack of mmproj-m-f16.gguf" in caplog.text
    assert fetch_files("user/m").projector.read_bytes() == b"projector"


def test_a_draft_model_is_fetched_and_its_projector_is_not(hub, run, model):
    hub.repositories["user/m"] = {"m-Q4_K_M.gguf": model}
    hub.repositories["user/draft"] = FILES | {"m-Q8_0.gguf": model}
    line = "plan -hf user/m -hfd user/draft:Q8_0"
    assert "m-Q8_0.gguf drafts for the model" in run(line)
    assert hub.downloads == ["m-Q4_K_M.gguf", "m-Q8_0.gguf"]
    hub.stop()
    assert "m-Q8_0.gguf drafts for the model" in run(f"{line} --offline")


def test_it_is_never_taken_for_the_model(hub):
    hub.repositories["user/m"] = FILES
    fetch_files("user/m").model.unlink()
    for offline, message in (True, "not in the hub cache"), (False, "No F16 file"):
        with pytest.raises(HubError, match=message):
            fetch_files("user/m:F16", offline=offline)


def test_an_older_snapshots_projector_serves_offline(hub):
    hub.repositories["user/m"] = FILES | {"m-Q8_0.gguf": b"other"}
    projector = fetch_files("user/m").projector
    hub.commit = "d" * 40
    fetch_model("user/m:Q8_0")
    assert fetch_files("user/m:Q8_0", offline=True).projector == projector
    assert cached_with_projector() == {"user/m:Q4_K_M", "user/m:Q8_0"}


def test_smolvlm_becomes_a_llama_and_a_projector(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(hub.home / "assets"))
    source = smolvlm_repository()
    hub.repositories |= {"a/tiny": source, "b/tiny": llama_repository()}
    files = fetch_files("a/tiny")
    assert files.model.read_bytes() == fetch_model("b/tiny").read_bytes()
    assert cached_models()["a/tiny:Q8_0"] == files.model.name
    assert cached_with_projector() == {"a/tiny:Q8_0"}
    assert fetch_files("a/tiny", projector=False).projector is None

    files.projector.unlink()
    assert fetch_files("a/tiny", offline=True) == files
    projector, weights = Checkpoint.open(files.projector), load(source["model.safetensors"])
    assert projector.get("clip.vision.preproc_image_size", int) == 64
    assert projector.array("clip.vision.image_std").tolist() == [0.25] * 3
    np.testing.assert_allclose(
        projector.weight("v.blk.1.ffn_up.weight", 96, WIDTH).floats(),
        weights["model.vision_model.encoder.layers.1.mlp.fc1.weight"],
        atol=2e-3,
    )


def test_llama_cpp_loads_the_pair(hub, llama_cpp):
    hub.repositories["user/tiny"] = smolvlm_repository()
    files = fetch_files("user/tiny")
    with llama_server(llama_cpp, files.model, "--mmproj", files.projector) as http:
        assert http.get("/props").json()["modalities"]["vision"]


def test_a_tower_with_other_arithmetic_is_refused(hub):
    hub.repositories["user/tiny"] = smolvlm_repository(hidden_act="quick_gelu")
    with pytest.raises(HubError, match="activation is quick_gelu"):
        fetch_files("user/tiny")
