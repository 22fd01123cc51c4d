import logging
import os

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _cache_assets

from shardline.cli import commands
from shardline.cli.main import main
from tests.support.hub import Hub
from tests.support.machines import machine
from tests.support.models import write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in that this process uses too, though the hub's client has read its variables."""
    hub = Hub(tmp_path / "home")
    endpoint = hub.environment["HF_ENDPOINT"]
    for name in list(os.environ):
        if name.startswith(("HF_", "LLAMA_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(hub.home / "hub"),
        "HF_TOKEN_PATH": str(hub.home / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(hub.home / "assets"))
    yield hub
    hub.stop()
    huggingface_hub.close_session()


@pytest.fixture
def run(hub, capfd, monkeypatch):
    """The real command, on a made-up machine with a 10 GB card."""
    monkeypatch.setattr(commands, "take_inventory", lambda with_gpus: machine(*[10] * with_gpus))
    monkeypatch.setattr(logging.root, "handlers", [])

    def run(line, status=0, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            if any(name.endswith("_proxy") for name in variables):
                huggingface_hub.close_session()  # which has read them
            ended = main(line.split())
        out, err = capfd.readouterr()
        assert ended == status and "Traceback" not in err, err
        return out + err

    return run


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf").read_bytes()
