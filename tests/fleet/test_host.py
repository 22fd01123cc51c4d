"""Things happen on the host of one real server: to its model file, its TMPDIR and its log."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.fleet.client import complete, metric, pids
from tests.support.models import write_model
from tests.support.server import SHARDLINE, Program, Server, wait_for

pytestmark = pytest.mark.usefixtures("namespaces")

# The server gets a small TMPDIR of its own, and its log passes through a `cat` that can be stopped.
WITH_A_HOST = 'mount -t tmpfs -o size=16m none "$TMPDIR" && exec "$@" 2> >(exec cat)'


@pytest.fixture(scope="module")
def server(namespaces, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    path, temporary = shutil.copy(model, folder / "model.gguf"), folder / ("long" * 40)
    temporary.mkdir()
    command = ("unshare", "-rm", "bash", "-c", WITH_A_HOST, "-", *SHARDLINE)
    with Server("-m", path, "-dev", "none", command=command, env={"TMPDIR": str(temporary)}) as own:
        own.path, own.temporary = path, Path(f"/proc/{own.process.pid}/root{temporary}")
        own.expected = replies(own)
        yield own


def replies(server):
    words = server.client.post("/tokenize", json={"content": "Hello <s> there"}).json()
    return (
        complete(server, list(range(1, 60)), 8, temperature=0).json()["tokens"],
        server.client.post("/detokenize", json=words).json(),
        server.client.get("/v1/models").json(),
    )


def kill_a_stage(server):
    victim = pids(server)[0]
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: pids(server)[0] != victim, "the server to notice")


def assert_unready_because(server, cause):
    start = len(server.log)
    kill_a_stage(server)
    wait_for(lambda: cause in server.log[start:], cause, timeout=30)
    assert server.client.get("/health").status_code == 503


def test_a_model_replaced_by_mv_gets_no_stage(server):
    kept = server.path.with_name("kept.gguf")
    os.link(server.path, kept)
    write_model(server.path.with_name("new.gguf"), seed=1).replace(server.path)
    assert replies(server) == server.expected
    assert_unready_because(server, f"{server.path} differs from the server's file")
    kept.replace(server.path)
    assert replies(server) == server.expected


def test_a_model_overwritten_by_cp_changes_no_reply_and_gets_no_stage(server, model):
    other = write_model(server.path.with_name("other.gguf"), seed=1)
    server.path.write_bytes(b"")  # as it is for a moment
    assert replies(server) == server.expected
    shutil.copyfile(other, server.path)
    assert replies(server) == server.expected
    assert_unready_because(server, f"{server.path} differs from the server's file")
    shutil.copyfile(model, server.path)
    assert replies(server) == server.expected


def test_a_full_tmpdir_is_named_and_a_cleaned_one_is_made_again(server):
    with pytest.raises(OSError, match="No space"):
        (server.temporary / "filler").write_bytes(bytes(16 << 20))
    assert replies(server) == server.expected
    assert_unready_because(server, "No space left on device. Make room there, or set TMPDIR")
    subprocess.run(["rm", "-r", *server.temporary.glob("shardline-*")], check=True)
    (server.temporary / "filler").unlink()
    assert replies(server) == server.expected


def test_an_unread_log_holds_up_neither_requests_nor_sigterm(server):
    [reader] = [each for each in server.descendants() if each.name() == "cat"]
    reader.suspend()
    try:
        for _ in range(600):  # each of these characters takes 12 bytes of the log
            assert server.client.get("/" + "🙂" * 200, timeout=10).status_code == 404
        assert metric(server, "shardline_log_lines_dropped_total")
        assert replies(server) == server.expected
        server.process.terminate()
        assert server.process.wait(30) == 0
    finally:
        reader.kill()


def test_a_start_in_a_full_tmpdir_names_it(model, tmp_path):
    script = 'mount -t tmpfs -o size=16k none "$TMPDIR" && exec "$@"'
    command = ("unshare", "-rm", "sh", "-c", script, "-", *SHARDLINE, "serve", "--port", "0")
    with Program(*command, "-m", model, "-dev", "none", env={"TMPDIR": str(tmp_path)}) as server:
        assert server.process.wait(60) == 1
        assert f"{tmp_path}/shardline-" in server.log and "No space left on device" in server.log
