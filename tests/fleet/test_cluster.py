import sys
import tempfile

import pytest

from tests.support.server import SHARDLINE, Program


@pytest.mark.timeout(600)
def test_two_nodes_in_separate_networks(tmp_path):
    alone = ("unshare", "-rnp", "--kill-child", "--mount-proc")
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths must fit in 107 bytes
        scenario = (sys.executable, "-m", "tests.fleet.two_nodes", tmp_path)
        with Program(*alone, *scenario, env={"RAY_TMPDIR": short}) as run:
            assert run.process.wait(580) == 0


def test_a_node_needs_a_token():
    with Program(*SHARDLINE, "node", env={"RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": ""}) as node:
        assert node.process.wait(60) == 1
        assert "set RAY_AUTH_TOKEN" in node.log
