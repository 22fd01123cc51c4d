"""Downloads that are stopped, and what they leave."""

import hashlib
import random
import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock

from shardline.hub import download
from shardline.hub.errors import HubError
from shardline.hub.fetch import fetch_model
from tests.support.server import SHARDLINE, Program, wait_for

CONTENT = random.Random(0).randbytes(5000)
ETAG = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def blobs(hub):
    hub.repositories["user/m"] = {"m.gguf": CONTENT}
    folder = hub.home / "hub/models--user--m/blobs"
    folder.mkdir(parents=True)
    return folder


def test_a_download_that_sigterm_stops_goes_on_at_the_next_start(hub, blobs):
    chunk = constants.DOWNLOAD_CHUNK_SIZE
    content = CONTENT * (chunk // len(CONTENT) + 100)
    hub.repositories["user/m"], hub.stall_after = {"m.gguf": content}, chunk + 1
    with Program(*SHARDLINE, "serve", "-hf", "user/m", env=hub.environment) as first:
        wait_for(lambda: any(part.stat().st_size == chunk for part in blobs.iterdir()), "a part")
        first.process.terminate()
        first.process.wait(30)
    hub.stall_after = None
    assert fetch_model("user/m").read_bytes() == content
    assert hub.starts == [0, chunk] and len(list(blobs.iterdir())) == 1


def test_whatever_parts_are_left_the_file_comes_whole_and_they_go(hub, blobs):
    rng = random.Random(0)
    for _ in range(12):
        shutil.rmtree(blobs.parent)
        blobs.mkdir(parents=True)
        sizes = rng.sample([0, 1, rng.randrange(5000), 5000, 5001], 2)
        damaged = rng.random() < 0.4
        for name, size in zip([ETAG, f"{ETAG}.0a1b2c3d"], sizes, strict=True):
            start = bytes(size) if damaged else (CONTENT + b"x")[:size]
            (blobs / f"{name}.incomplete").write_bytes(start)
        (blobs / f"{'0' * 64}.incomplete").write_bytes(b"of another version")
        hub.starts.clear()
        assert fetch_model("user/m").read_bytes() == CONTENT
        assert [path.name for path in blobs.iterdir()] == [ETAG]
        held = max(size for size in sizes if size <= 5000)
        assert hub.starts == [held] * (held < 5000) + [0] * (damaged and held > 0)


def test_a_part_that_another_process_is_filling_stays(hub, blobs):
    part, locks = blobs / "abc.incomplete", hub.home / "hub/.locks/models--user--m"
    part.touch()
    locks.mkdir(parents=True)
    with WeakFileLock(locks / "abc.lock"):
        fetch_model("user/m")
    assert part.exists()
    fetch_model("user/m")
    assert not part.exists()


def test_xet_starts_a_download_and_http_ends_it(hub, blobs, monkeypatch):
    def interrupted(incomplete_path, **options):
        incomplete_path.write_bytes(CONTENT[:700])
        raise KeyboardInterrupt

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(
        download, "xet_get", create_autospec(download.xet_get, side_effect=interrupted)
    )
    xet = SimpleNamespace(file_hash="0" * 64, refresh_route="")
    monkeypatch.setattr(file_download, "parse_xet_file_data_from_response", lambda *_, **__: xet)
    with pytest.raises(KeyboardInterrupt):
        fetch_model("user/m")
    assert fetch_model("user/m").read_bytes() == CONTENT and hub.starts == [700]


def test_a_file_that_cannot_fit_is_refused_before_it_fills_the_volume(hub, blobs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4999))
    with pytest.raises(HubError, match=f"m.gguf needs .* are free in {hub.home}/hub"):
        fetch_model("user/m")
    assert hub.downloads == []
