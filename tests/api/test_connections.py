"""Clients that leave, stall or send a lot."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from shardline.gateway.http import delivery
from tests.support.server import wait_for


def connect(gateway, **body):
    url, data = httpx.URL(gateway.url), json.dumps({"prompt": "x", **body}).encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect((url.host, url.port))
    head = b"POST /completion HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(data)
    client.sendall(head + data)
    return client


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("said", ["", "some tokens"])
@pytest.mark.parametrize("n", [1, 3])
def test_a_client_that_leaves_cancels_all_its_requests(gateway, streamed, said, n):
    gateway.fleet.say(*[said] * n, then="hang")
    with connect(gateway, stream=streamed, n=n):
        wait_for(lambda: len(gateway.fleet.requests) == n, "the request")
        assert not gateway.fleet.cancelled
    wait_for(lambda: len(gateway.fleet.cancelled) == n, "the cancellation")


def test_one_choice_s_failure_cancels_the_others(gateway):
    gateway.fleet.say("a", then="hang")
    gateway.fleet.say("b", then="error")
    assert gateway.events("/completion", prompt="x", n=2)[-1]["error"]["code"] == 500
    assert len(gateway.fleet.cancelled) == 1


def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(gateway, monkeypatch):
    monkeypatch.setattr(delivery, "PING_SECONDS", 0.05)
    gateway.fleet.say("x" * 400, then="hang")
    # About 12 MB, which is more than the sockets' buffers hold.
    with connect(gateway, stream=True, n_probs=512):
        wait_for(lambda: gateway.fleet.requests, "the request")
        assert gateway.post("/completion", prompt="x")["content"] == "Hello"
        assert not gateway.fleet.cancelled
        monkeypatch.setattr(delivery, "STALL_SECONDS", 0.1)
        wait_for(lambda: gateway.fleet.cancelled, "the cancellation")


def test_a_silent_stream_is_kept_alive(gateway, monkeypatch):
    monkeypatch.setattr(delivery, "PING_SECONDS", 0.05)
    gateway.fleet.say("", then="hang")
    with gateway.http.stream("POST", "/completion", json={"prompt": "x", "stream": True}) as reply:
        assert reply.headers["X-Accel-Buffering"] == "no"
        assert next(reply.iter_lines()) == ":"


@pytest.mark.parametrize("path", ["/tokenize", "/completion"])
def test_a_large_text_holds_up_neither_probes_nor_small_requests(gateway, monkeypatch, path):
    tokenizer, entered, release = gateway.fleet.tokenizer, threading.Event(), threading.Event()
    encode = tokenizer.encode

    def slow_encode(text, *options):
        if len(text) > 1000:
            entered.set()
            release.wait(60)
        return encode(text, *options)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    body = {"content" if path == "/tokenize" else "prompt": "x" * 300_000}
    with ThreadPoolExecutor() as pool:
        large = [pool.submit(gateway.http.post, path, json=body) for _ in range(4)]
        assert entered.wait(60)
        assert gateway.http.get("/health").is_success
        assert gateway.post("/tokenize", content="a") == {"tokens": [64]}
        assert not any(each.done() for each in large)
        release.set()
