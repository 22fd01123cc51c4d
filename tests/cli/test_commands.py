"""The commands that end without a server."""

import logging
import re
import socket
import subprocess
import sys

import pytest

from shardline.cli import commands
from shardline.cli.main import main
from tests.support.machines import machine, write_hollow_model
from tests.support.models import write_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture
def run(capfd, monkeypatch):
    """Runs in this process, on a made-up machine with a 10 GB card."""
    monkeypatch.setattr(commands, "take_inventory", lambda with_gpus: machine(*[10] * with_gpus))
    monkeypatch.setattr(logging.root, "handlers", [])

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_hollow_model(tmp_path_factory.mktemp("large") / "27b.gguf", "qwen3.6-27b")


def test_list_devices_needs_no_model(run):
    expected = "  CUDA0: Card (81920 MiB, 10240 MiB free)\n  CPU: 16 threads"
    assert expected in run("--list-devices").out
    assert expected in run("serve", "--list-devices").out
    assert "CUDA" not in run("serve", "-dev", "none", "--list-devices").out


def test_plan_shows_stages_memory_capacity_and_one_notice(run, large):
    out, err = run("plan", "-m", large, "-c", 4096, "-ngl", 20, "-np", 2, "--mlock", "--no-mmap")
    assert "KV pool of 4096 tokens (f16), context of 4096 per request, 2 running at once" in out
    assert re.search(r"0 +CPU +0-44 +[\d.]+ GiB +16 threads", out)
    assert re.search(r"1 +CUDA0 +45-63 \+ head +[\d,]+ MiB +launch queues 1x", out)
    assert err.endswith("no effect in Shardline: --mlock, --no-mmap\n") and err.count("\n") == 1


def test_no_variable_of_llama_server_is_ignored_in_silence(run, large, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_OF_TOMORROW", "secret")
    monkeypatch.setenv("LLAMA_ARG_PORT", "1")
    assert run("inspect", large).err.endswith("no effect in Shardline: LLAMA_ARG_OF_TOMORROW\n")


def test_cpu_moe_is_refused_with_the_largest_ngl_that_fits(run, large):
    message = run("serve", "-m", large, "--n-cpu-moe", 10, "-ngl", 99, status=1).err
    layers = int(re.search(r"--n-cpu-moe .* Use -ngl (\d+)", message)[1])
    run("plan", "-m", large, "-ngl", layers, "-ncmoe", 0)
    assert "too full" in run("plan", "-m", large, "-ngl", layers + 1, status=1).err


@pytest.mark.parametrize(("ipv6", "host"), [(True, "::"), (False, "0.0.0.0")])
def test_every_address_means_ipv4_on_a_kernel_without_ipv6(run, large, monkeypatch, ipv6, host):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: ipv6)
    monkeypatch.setattr("shardline.gateway.serve.serve", lambda *given: given[-2] != host)
    run("serve", "-m", large, "--host", "::")


def test_rope_flags_stretch_the_context(run, tmp_path):
    path = write_model(tmp_path / "model.gguf")
    assert "context of 4096 " in run("plan", "-m", path).out
    yarn = ("--rope-scaling", "yarn", "--rope-scale", 4)
    assert "context of 16384 " in run("plan", "-m", path, *yarn).out


def test_inspect_describes_a_model(run, large):
    facts = dict(re.findall(r"(?m)^(.+?): +(.*)$", run("inspect", large).out))
    assert facts["Architecture"] == "qwen35" and facts["Context"] == "131072"
    assert facts["Types"].startswith("Q4_K (") and facts["Size"].endswith(" GiB")
    assert facts["KV cache"] == "64.0 KiB per token" and facts["State"] == "150 MiB per request"
    assert facts["Supported"] == "yes"


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_inspect_describes_what_it_cannot_serve_too(run, tmp_path, key):
    path = write_model(
        tmp_path / "model.gguf", metadata={key: "novel", "general.name": "a\n\x1b[2J"}
    )
    out = run("inspect", path, status=1).out
    assert re.search(r"Supported: +no: .*novel", out) and "Q4_K" in out and r"a\n\x1b[2J" in out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(LFS_POINTER), "LFS"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: write_model(path, metadata={"general.architecture": "mamba"}), "mamba"),
        (lambda path: write_model(path, edit=lambda t: t.pop("blk.2.ffn_up.weight")), "ffn_up"),
    ],
)
def test_a_bad_file_ends_with_one_message_before_ray_is_imported(tmp_path, damage, cause):
    path = write_model(tmp_path / "model.gguf")
    damage(path)
    script = (
        "import sys; from shardline.cli.main import main; "
        "sys.modules['ray'] = None; sys.exit(main())"
    )
    line = [sys.executable, "-c", script, "serve", "-m", path, "-dev", "none"]
    done = subprocess.run(line, capture_output=True, text=True)
    [message] = done.stderr.splitlines()
    assert done.returncode == 1 and str(path) in message and cause in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "-m FILE"),
        (["bench"], "--url"),
        (["sevre"], "no command"),
        (["node", "-x"], "-x"),
    ],
)
def test_usage_errors_end_with_status_one(run, arguments, message):
    assert message in run(*arguments, status=1).err
