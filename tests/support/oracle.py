"""llama.cpp's server on a free loopback port, as an oracle."""

import socket
from contextlib import contextmanager, suppress

import httpx
import numpy as np

from tests.support.server import Program, wait_for


@contextmanager
def llama_server(folder, model, *flags):
    """Yields an httpx client for it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = folder / "llama-server", "-m", model, "--port", port, "-t", "1", "--no-warmup"
    with (
        Program(*command, *flags) as program,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False) as http,
    ):

        def is_ready():
            assert program.process.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health").is_success

        wait_for(is_ready, "llama-server")
        yield http


def next_logprobs(http, tokens, vocabulary):
    """Either server's log-probabilities after these tokens."""
    body = {"prompt": list(map(int, tokens)), "n_predict": 1, "n_probs": vocabulary}
    # The grammar keeps llama-server from a reply that is not UTF-8, on which it fails.
    body |= {"temperature": 0, "cache_prompt": True, "grammar": "root ::= [a-z]+"}
    reply = http.post("/completion", json=body).raise_for_status().json()
    row = np.full(vocabulary, -80.0)
    for entry in reply["completion_probabilities"][0]["top_logprobs"]:
        row[entry["id"]] = max(entry["logprob"], -80.0)
    return row
