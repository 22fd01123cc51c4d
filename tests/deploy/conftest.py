import pytest

from tests.deploy.kubernetes import control_plane
from tests.deploy.traffic import Pair
from tests.support.models import write_model


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    pair = Pair(write_model(tmp_path_factory.mktemp("pair") / "model.gguf"))
    try:
        pair.wait_ready()
        yield pair
    finally:
        pair.close()
