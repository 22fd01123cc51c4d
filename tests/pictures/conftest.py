from contextlib import ExitStack

import pytest
from gguf import TokenType

from shardline.gateway.pictures.geometry import Proportional, Stretched, Tiled
from shardline.gateway.pictures.settings import PictureSettings
from tests.api.harness import MARKUP, scripted_gateway
from tests.support import synth_gguf
from tests.support.models import write_model
from tests.support.templates import MAY_THINK

TOKENS = [
    *(
        text
        for kind in (Proportional, Stretched, Tiled)
        for text in (kind.placeholder, *kind.frame)
    ),
    *("<global-img>", "<row_1_col_1>", "<row_1_col_2>"),
]


def write_seeing_model(path):
    """Its vocabulary has the tokens of every kind of projector."""
    values, added = synth_gguf.vocabulary(512), [*TOKENS, *MARKUP]
    types = [int(TokenType.CONTROL)] * len(TOKENS) + [int(TokenType.USER_DEFINED)] * len(MARKUP)
    values["tokenizer.ggml.tokens"][-2 - len(added) : -2] = added
    values["tokenizer.ggml.token_type"][-2 - len(added) : -2] = types
    values["tokenizer.chat_template"] = MAY_THINK
    return write_model(path, layers=2, hidden=128, metadata=values)


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("seeing") / "m.gguf")


@pytest.fixture
def start(seeing_model):
    """Starts a gateway before a scripted fleet, with a row for each 32 x 32 pixels by default."""
    with ExitStack() as stack:

        def start(geometry=None, api=(), **limits):
            options = {"geometry": geometry or Proportional(32, 1, 64), **dict(api)}
            pictures = PictureSettings(**limits)
            return stack.enter_context(scripted_gateway(seeing_model, pictures=pictures, **options))

        yield start


@pytest.fixture(scope="session")
def _gateway(seeing_model):
    with scripted_gateway(seeing_model, geometry=Proportional(32, 1, 64)) as gateway:
        yield gateway


@pytest.fixture
def gateway(_gateway):
    _gateway.fleet.reset()
    return _gateway
