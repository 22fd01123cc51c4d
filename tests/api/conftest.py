import pytest

from tests.api.harness import scripted_gateway, write_chat_model
from tests.support.templates import MAY_THINK, OPENS_THOUGHT


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("api") / "chat.gguf", MAY_THINK)


@pytest.fixture(scope="session")
def _gateways(chat_model):
    with (
        scripted_gateway(chat_model) as plain,
        scripted_gateway(chat_model, chat_template=OPENS_THOUGHT) as thinking,
    ):
        yield plain, thinking


@pytest.fixture
def gateway(_gateways):
    """Its model calls tools in JSON, and may open a thought."""
    _gateways[0].fleet.reset()
    return _gateways[0]


@pytest.fixture
def thinker(_gateways):
    """Its model calls tools in tags, and its template opens a thought."""
    _gateways[1].fleet.reset()
    return _gateways[1]
