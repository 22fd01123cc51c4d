"""The real application on a loopback port, in front of a fleet that says what a test scripts."""

import asyncio
import json
import re
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPResponse
from pathlib import Path

import httpx
import numpy as np
import uvloop
from gguf import TokenType

from shardline.engine.request import TokenLogprobs, Update
from shardline.fleet.status import FleetStatus
from shardline.fleet.stream import Stream
from shardline.gateway.generation.constraints import Constraints
from shardline.gateway.http.server import HttpServer, listen
from shardline.gateway.settings import ApiSettings
from shardline.gateway.text.model import TextModel
from shardline.model.checkpoint import Checkpoint
from tests.support import synth_gguf
from tests.support.fixed import fixed_app
from tests.support.models import write_model

MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def write_chat_model(path, template, **metadata):
    """A tiny model whose vocabulary has tokens for thinking and for tool calls."""
    values = synth_gguf.vocabulary(512)
    values["tokenizer.ggml.tokens"][-6:-2] = MARKUP
    values["tokenizer.ggml.token_type"][-6:-2] = [int(TokenType.USER_DEFINED)] * 4
    values["tokenizer.chat_template"] = template
    return write_model(path, layers=2, metadata=values | metadata)


class ScriptedFleet:
    """Answers each request with the next scripted reply, a token per turn of the event loop."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.state = "ready"
        self.context = 4096
        self.max_running = 4
        self.speculates = False
        self.status = FleetStatus((), 0, 0, 0)
        self.refusal = None  # an exception for `submit` to raise
        self.vector = lambda request: [3, 4, 0, len(request.prompt) - 1]
        self.scripts = []
        self.requests = []
        self.cancelled = []
        self._tasks = set()

    def say(self, *replies, then="stop", at_once=1):
        """Replies are text or ids. `then` is "stop", "error", or "hang" for no ending."""
        for reply in replies:
            tokens = self.tokenizer.encode(reply).tolist() if isinstance(reply, str) else reply
            self.scripts.append((tokens, then, at_once))

    @property
    def prompt(self):
        return self.tokenizer.decode(self.requests[-1].prompt)

    def submit(self, requests, follow_up=False):
        if self.refusal:
            raise self.refusal
        self.requests += requests
        streams = [Stream(request, self.cancelled.append, lambda _: None) for request in requests]
        for stream in streams:
            if not self.scripts:
                self.say("Hello")
            self._tasks.add(asyncio.create_task(self._play(stream, *self.scripts.pop(0))))
        return streams

    def statistics(self):
        return self.status

    def describe(self):
        return {"replicas": [{"state": self.state, "stages": []}]}

    async def _play(self, stream, tokens, then, at_once):
        request = stream.request
        first = Update(cached_tokens=len(request.prompt) // 4, queue_seconds=0.0)
        if request.score_prompt:
            first.prompt_logprobs = [_logprobs(token, request) for token in request.prompt[1:]]
        stream.deliver(first)
        if then == "stop":
            tokens = [*tokens, request.stop_tokens[-1]]
        last = Update(finish=then, error="The worker is gone." if then == "error" else None)
        if len(tokens) > request.max_tokens:
            tokens, last = tokens[: request.max_tokens], Update(finish="length")
        if request.pooling:
            rows = len(request.prompt) if request.pooling == "none" else 1
            last.embedding = np.float32(self.vector(request) * rows).tobytes()
        for start in range(0, len(tokens), at_once):
            await asyncio.sleep(0)
            if stream in self.cancelled:
                return
            part = tokens[start : start + at_once]
            asked = request.num_logprobs is not None
            stream.deliver(Update(part, [_logprobs(token, request) for token in part if asked]))
        if last.finish == "error":
            await asyncio.sleep(0.01)
        if last.finish != "hang":
            stream.deliver(last)


def _logprobs(token, request):
    """The token itself at -0.5, and then its neighbours at -1.5, -2.5 and so on."""
    ranks = range(request.num_logprobs)
    return TokenLogprobs(-0.5, [(token + r) % 512 for r in ranks], [-0.5 - r for r in ranks])


class Gateway:
    def __init__(self, url, fleet, http):
        self.url = url
        self.fleet = fleet
        self.http = http

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def refusal(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 400, reply.text
        return reply.json()["error"]

    def events(self, path, **body):
        reply = self.http.post(path, json=body | {"stream": True})
        assert reply.status_code == 200, reply.text
        lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]


def connect(server, start=b""):
    """A socket that has sent `start`, for what no HTTP client would send."""
    client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=30)
    client.sendall(start)
    return client


def post_head(path, length, headers=b""):
    start = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n"
    return start.encode() + headers + b"\r\n"


def read_reply(client):
    with HTTPResponse(client) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read())


def peak_memory(pid, reset=False):
    """A process's most resident bytes since the last `reset`."""
    if reset:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@contextmanager
def scripted_gateway(model, max_connections=1000, geometry=None, **settings):
    api, checkpoint = ApiSettings(**settings), Checkpoint.open(model)
    text = TextModel.load(checkpoint, api.chat_template)
    fleet = ScriptedFleet(text.tokenizer)
    constraints = Constraints(text)
    app = fixed_app(api, checkpoint, text, constraints, fleet, geometry)
    server = HttpServer(app, max_connections)
    server.config.timeout_graceful_shutdown = 1
    with listen("127.0.0.1", 0) as listener, closing(constraints):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=uvloop.run, args=(server.serve([listener]),), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                yield Gateway(url, fleet, http)
        finally:
            server.should_exit = True
            thread.join()
