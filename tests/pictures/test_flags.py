"""Which projector a model gets, and with what limits."""

import shutil

import pytest

from shardline.cli import commands
from shardline.cli.flags import SERVE
from shardline.cli.library import library
from shardline.cli.parser import parse
from shardline.gateway.pictures.geometry import Tiled
from shardline.hub.fetch import fetch_files
from tests.hub.conftest import hub, run  # noqa: F401
from tests.support.hub_encoders import encoder_repository, smolvlm_repository
from tests.support.models import write_model

# ruff: noqa: F811


@pytest.fixture
def files(hub):
    hub.repositories["user/seer"] = smolvlm_repository()
    return fetch_files("user/seer")


def launch(line, **variables):
    return commands._open(parse(SERVE, f"-dev none {line}".split(), variables))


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
    assert "vocabulary lacks <fake_token_around_image>" in run("plan -hf user/seer", status=1)


def test_a_projector_that_does_not_fit_is_refused(files, hub, run, tmp_path):
    other = write_model(tmp_path / "other.gguf")
    hub.repositories["user/bert"] = encoder_repository()
    for model, projector, words in (
        (f"-m {other}", files.projector, "another model's"),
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
