"""Two real servers, and clients that keep them busy."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from tests.deploy.tools import free_ports
from tests.support import faulty
from tests.support.server import Server

STEP_SECONDS = 0.02
# Enough that a hash all but surely gives each server some.
KEYS = [f"key-{number}" for number in range(20)]


class Pair:
    """Their steps are slowed to the pace of a large model."""

    def __init__(self, model):
        self._model = model
        self.ports = free_ports(2)
        self.servers = [self._start(index) for index in range(2)]

    @property
    def addresses(self):
        """By the names that the shipped files use."""
        return {f"server-{n + 1}:8080": f"127.0.0.1:{port}" for n, port in enumerate(self.ports)}

    def wait_ready(self):
        for server in self.servers:
            server.wait_ready()

    def restart(self, index):
        old = self.servers[index]
        old.process.terminate()
        assert old.process.wait(60) == 0
        old.close()
        self.servers[index] = self._start(index)
        self.servers[index].wait_ready()

    def close(self):
        for server in self.servers:
            server.close()

    def _start(self, index):
        devices = ("CPU,CPU", "none")[index]
        flags = ("-m", self._model, "-dev", devices, "-t", "1", "--port", self.ports[index])
        access = ("--public-metrics", "--api-key", ",".join(KEYS))
        env = {"STEP_SECONDS": str(STEP_SECONDS)}
        return Server(*flags, *access, env=env, command=faulty.COMMAND, wait=False)


def client_of(url, **headers):
    headers = headers or {"Authorization": f"Bearer {KEYS[0]}"}
    # Plain HTTP has no use for certificates, which are slow to load.
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False, verify=False)


def question(tokens, messages=None, **more):
    messages = messages or [{"role": "user", "content": "Hello. " * 10}]
    return {"messages": messages, "max_tokens": tokens, "ignore_eos": True, **more}


def ask(client, body, **options):
    """The id and usage of a reply, which must be whole."""
    body = body | {"stream_options": {"include_usage": True}} if body.get("stream") else body
    reply = client.post("/v1/chat/completions", json=body, **options).raise_for_status()
    text = reply.text
    if body.get("stream"):
        *_, text, done = (line.removeprefix("data: ") for line in text.splitlines() if line)
        assert done == "[DONE]"
    usage = json.loads(text)["usage"]
    assert usage["completion_tokens"] == body["max_tokens"]
    return reply.headers["X-Request-Id"], usage


@contextmanager
def load(urls, clients):
    """Gives a growing list of the replies' ids. A request that fails is raised at the end."""
    stop, ids = threading.Event(), []

    def converse(url, number):
        # Half of the requests are streamed, and half have the size of an agent's.
        body = question(10, stream=bool(number & 1), padding="x" * 500_000 * bool(number & 2))
        with client_of(url) as client:
            while not stop.is_set():
                headers = {"X-Conversation-Id": str(len(ids))} if len(ids) % 3 else {}
                ids.append(ask(client, body, headers=headers)[0])

    with ThreadPoolExecutor(len(urls) * clients) as pool:
        talks = [pool.submit(converse, url, number) for url in urls for number in range(clients)]
        try:
            yield ids
        finally:
            stop.set()
        for talk in talks:
            talk.result()
