"""Which projector a model gets, and with what limits."""

import json
import shutil
import sys
from bisect import bisect_left

import pytest

from shardline.cli import commands
from shardline.cli.flags import SERVE
from shardline.cli.library import library
from shardline.cli.parser import parse
from shardline.engine.placement.errors import DoesNotFitError
from shardline.fleet.budget import _is_as_good
from shardline.gateway.pictures.geometry import Tiled
from shardline.hub.fetch import fetch_files
from tests.hub.conftest import hub, run  # noqa: F401
from tests.pictures.drawings import noise, part, text, user
from tests.support.hub_encoders import encoder_repository, smolvlm_repository
from tests.support.machines import GIB, machine
from tests.support.models import write_model
from tests.support.server import Server
from tests.support.stacks import write_tower

# ruff: noqa: F811

SHORT_OF_MEMORY = """
import runpy
from shardline.gateway.models import model
from tests.support.machines import machine
model.take_inventory = lambda with_gpus: machine(memory={})
runpy.run_module("tests.support.threaded", run_name="__main__")
"""


@pytest.fixture
def files(hub):
    source = smolvlm_repository()
    words = json.loads(source["tokenizer.json"])
    frame = {"id": len(words["model"]["vocab"]), "content": Tiled.frame[0]}
    words["added_tokens"].append(words["added_tokens"][0] | frame)
    hub.repositories["user/seer"] = source | {"tokenizer.json": json.dumps(words).encode()}
    return fetch_files("user/seer")


def launch(line, **variables):
    return commands._open(parse(SERVE, f"-dev none {line}".split(), variables))


def fits(opened, free_bytes):
    try:
        return bool(opened.place([machine(memory=free_bytes / GIB)], 1))
    except DoesNotFitError:
        return False


def test_a_repository_s_projector_is_used_unless_declined(files, seeing_model, run):
    assert isinstance(launch("-hf user/seer").geometry, Tiled)
    assert launch("-hf user/seer --no-mmproj").geometry is None
    assert launch("-hf user/seer", LLAMA_ARG_NO_MMPROJ_AUTO="1").geometry is None
    assert launch(f"-m {files.model}").geometry is None
    variables = {"LLAMA_ARG_MMPROJ": str(files.projector), "LLAMA_ARG_IMAGE_MAX_TOKENS": "9"}
    assert launch(f"-m {files.model}", **variables).geometry.most == 9
    assert f"Projector:     {files.projector}" in run("inspect -hf user/seer")
    line = f"plan -m {seeing_model} --mmproj {files.projector}"
    assert "of stage 0, on CUDA0" in run(line)
    assert "of stage 0, on the CPU" in run(f"{line} --no-mmproj-offload")


def test_one_that_was_only_found_never_keeps_the_model_from_starting(files, hub, run, tmp_path):
    plain = write_model(tmp_path / "plain.gguf", hidden=128)
    unknown = write_tower(tmp_path / "a", "gemma3", metadata={"clip.projector_type": "pixtral"})
    for number, (projector, cause) in enumerate(
        (
            (files.projector.read_bytes(), "vocabulary lacks <fake_token_around_image>"),
            (files.projector.read_bytes()[:-100], "mmproj.gguf"),
            (unknown.read_bytes(), "'pixtral' is not supported"),
            (b"", "mmproj.gguf"),
        )
    ):
        hub.repositories[f"user/m{number}"] = {
            "m.gguf": plain.read_bytes(),
            "mmproj.gguf": projector,
        }
        said = run(f"plan -hf user/m{number}")
        assert "will take no pictures" in said and cause in said and "of stage 0" not in said


def test_one_that_was_only_found_yields_where_memory_is_short(files, hub):
    found, named = launch("-hf user/seer"), launch(f"-m {files.model} --mmproj {files.projector}")
    sizes = range(1 << 32)
    enough = bisect_left(sizes, True, key=lambda size: fits(named, size))
    assert found.place([machine(memory=enough / GIB)], 1).replicas[0].projector
    blind = found.place([machine(memory=(enough - 1) / GIB)], 1)
    assert blind.replicas[0].projector is None and "will take no pictures" in blind.notes[0]
    assert not _is_as_good(blind, found.place([machine(memory=enough / GIB)], 1))

    command = sys.executable, "-c", SHORT_OF_MEMORY.format((enough - 1) / GIB)
    with Server("-hf", "user/seer", "-dev", "none", command=command, env=hub.environment) as server:
        assert not server.client.get("/props").json()["modalities"]["vision"]
        for parts, status in ([text("a")], 200), ([part(noise(8, 8))], 400):
            body = {"messages": [user(*parts)], "max_tokens": 1}
            assert server.client.post("/v1/chat/completions", json=body).status_code == status


def test_a_projector_that_does_not_fit_is_refused(files, hub, run, tmp_path):
    other = write_model(tmp_path / "other.gguf")
    wordless = write_model(tmp_path / "wordless.gguf", hidden=128)
    hub.repositories["user/bert"] = encoder_repository()
    for model, projector, words in (
        (f"-m {other}", files.projector, "another model's"),
        (f"-m {wordless}", files.projector, "vocabulary lacks <fake_token_around_image>"),
        (f"-m {other}", other, "not a projector"),
        (f"-m {other}", tmp_path / "absent.gguf", "absent.gguf"),
        ("-hf user/bert", files.projector, "takes only text"),
    ):
        said = run(f"serve {model} --mmproj {projector}", status=1)
        assert "--mmproj: " in said and words in said
    assert "an encoder" in run("plan -hf user/bert")
    assert "cls.output.weight" in run("plan -hf user/bert --rerank", status=1)


def test_limits_and_sources_reach_the_gateway(files, run, tmp_path):
    line = f"-m {files.model} --media-path {tmp_path} --image-max-count 3 --media-hosts A.test,*.b"
    pictures = launch(line, SHARDLINE_MEDIA_HOSTS="[::1]:81").api.pictures
    assert (pictures.media_path, pictures.image_max_count) == (tmp_path, 3)
    assert pictures.media_hosts == ("a.test", "*.b", "[::1]:81")
    said = run("serve --media-hosts http://a --image-min-tokens 9 --image-max-tokens 8", status=1)
    assert "not 'http://a'" in said and "is above --image-max-tokens" in said


def test_each_of_several_models_gets_its_own(files, tmp_path, caplog):
    folder = tmp_path / "models"
    for names, source in (
        ("a-Q8_0 a-2-Q8_0 b.Q4_K_M own/m declined/m named", files.model),
        ("mmproj-a-F16 b.mmproj-f16 mmproj-F16 own/mmproj declined/mmproj", files.projector),
        ("unfit/mmproj", files.projector),
        ("unfit/m", write_model(tmp_path / "other.gguf")),
    ):
        for path in (folder / f"{name}.gguf" for name in names.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, path)
    presets = tmp_path / "presets.ini"
    presets.write_text(f"[declined]\nno-mmproj = true\n[named]\nmmproj = {files.projector}\n")
    line = f"-dev none --models-dir {folder} --models-preset {presets} --mmproj {files.projector}"
    listings = library(parse(SERVE, line.split(), {}), commands._open).scan()
    listings = [each for each in listings if each.source != "cache"]
    seeing = {"a-Q8_0", "b.Q4_K_M", "own", "named"}
    assert len(listings) == 7
    assert {each.name for each in listings if each.has_projector} == seeing | {"unfit"}
    assert {each.name for each in listings if each.open().geometry} == seeing
    assert "will take no pictures" in caplog.text
