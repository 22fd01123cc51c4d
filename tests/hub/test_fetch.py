"""`-hf` against a stand-in hub. Its client reads its settings once, so each run is a process."""

import subprocess
import sys

import pytest

from shardline.hub.fetch import match_quant, model_files
from tests.support.hub import Hub, llama_repository
from tests.support.models import write_model

FILES = [
    "README.md",
    "m-imatrix.gguf",
    "mmproj-F16.gguf",
    "mmproj-Q8_0.gguf",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.q4_k_m.gguf",
    "m-Q4_K_L.gguf",
    "m-UD-Q6_K_XL.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "Q8_0/m-00001-of-00002.gguf",
]
# The real command, on a made-up machine with a 10 GB card.
WITH_A_GPU = """
from shardline.cli import commands, main
from tests.support.machines import machine
commands.take_inventory = lambda with_gpus: machine(*[10] * with_gpus)
raise SystemExit(main.main())
"""


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path / "home")
    yield hub
    hub.stop()


@pytest.fixture
def run(hub, pytestconfig):
    def run(line, status=0, **variables):
        done = subprocess.run(
            [sys.executable, "-c", WITH_A_GPU, *line.split()],
            env=hub.environment | variables,
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf").read_bytes()


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("Q4_K_M", "m.q4_k_m.gguf"),
        ("q4_k_l", "m-Q4_K_L.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q6_K_XL", "m-UD-Q6_K_XL.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("F16", None),
        ("Q6_K", None),
        ("Q4_XS", None),
        (".*", None),
    ],
)
def test_a_quant_matches_a_whole_word_in_any_case(quant, expected):
    assert match_quant(model_files(FILES), quant) == expected


def test_the_first_file_is_a_model():
    assert model_files(["a-imatrix.gguf", "a-mmproj.gguf", "b.gguf"])[0] == "b.gguf"


def test_llama_servers_command_lines_plan_unchanged(hub, run, model, tmp_path):
    deep = write_model(tmp_path / "deep.gguf", "qwen35", layers=64).read_bytes()
    for name, quant, content in (
        ("Qwen3.5-0.8B", "Q4_K_M", model),
        ("Qwen3.6-27B", "Q4_K_L", deep),
    ):
        files = {f"Qwen_{name}-{other}.gguf": b"" for other in ("IQ2_M", "Q4_K_S", "Q4_K_M")}
        files |= {f"mmproj-Qwen_{name}-f16.gguf": b"", f"Qwen_{name}-{quant}.gguf": content}
        hub.repositories[f"bartowski/Qwen_{name}-GGUF"] = files

    small = run("plan -hf bartowski/Qwen_Qwen3.5-0.8B-GGUF:Q4_K_M -dev none --port 8899")
    assert "CPU" in small and "CUDA" not in small
    large = run(
        "plan -hf bartowski/Qwen_Qwen3.6-27B-GGUF:Q4_K_L -dev CUDA0 -c 4096 -ngl 29 --port 8888 "
        "--verbose --parallel 1"
    )
    assert "CPU 0-35 " in " ".join(large.split()) and "CUDA0 36-63 + head" in " ".join(
        large.split()
    )
    assert "KV pool of 4096 tokens" in large and "Qwen_Qwen3.6-27B-Q4_K_L.gguf: 0%" in large
    assert hub.downloads == ["Qwen_Qwen3.5-0.8B-Q4_K_M.gguf", "Qwen_Qwen3.6-27B-Q4_K_L.gguf"]


def test_a_split_model_comes_whole_and_then_needs_no_hub(hub, run, shared):
    parts = sorted((shared / "conformance/models").glob("llama-split-*.gguf"))
    hub.repositories["user/split"] = {f"sub/{part.name}": part.read_bytes() for part in parts}
    assert "in 3 parts" in run("inspect -hf user/split")
    hub.requests.clear()
    assert "in 3 parts" in run("inspect -hf user/split:q4_k_m", LLAMA_OFFLINE="1")
    assert hub.requests == []
    hub.stop()
    assert "comes from the cache" in run("inspect -hf user/split")


def test_a_private_repository_needs_its_token_and_an_exact_file_wins(hub, run, model):
    hub.repositories["user/private"], hub.token = {"a-Q4_K_M.gguf": b"", "b.gguf": model}, "secret"
    assert "set HF_TOKEN" in run("inspect -hf user/private", status=1)
    assert "secret" not in run("inspect -hf user/private:Q4_K_M -hff b.gguf", HF_TOKEN="secret")
    assert hub.downloads == ["b.gguf"]


def test_what_is_missing_is_named(hub, run):
    hub.repositories["user/one"] = {"a-Q8_0.gguf": b""}
    assert "It has a-Q8_0.gguf" in run("serve -hf user/one:Q2_K", status=1)
    assert "not in the hub cache" in run("serve -hf user/one --offline", status=1)


def test_safetensors_convert_once_and_offline_too(hub, run):
    hub.repositories["user/tiny"] = llama_repository()
    assert "Converting" in run("inspect -hf user/tiny")
    assert "Converting" not in run("inspect -hf user/tiny")
    [converted] = hub.home.rglob("*.gguf")
    first = converted.read_bytes()
    converted.unlink()
    hub.requests.clear()
    assert "Converting" in run("inspect -hf user/tiny --offline")
    assert hub.requests == [] and converted.read_bytes() == first
