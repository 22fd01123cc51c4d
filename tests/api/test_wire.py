"""HTTP itself: offers of other protocols, and requests that are slow, huge or too many."""

import json
import random
import socket
import time
from contextlib import ExitStack

import pytest

from shardline.gateway.http import body, connection
from shardline.gateway.http.server import listen
from tests.api.harness import connect, post_head, read_reply, scripted_gateway
from tests.support.server import wait_for

PROBE = b"GET /livez HTTP/1.1\r\nHost: test\r\n\r\n"
TOKENIZE = b'{"content": "a"}'
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


def test_an_offer_of_http_2_is_ignored_however_the_request_is_cut(gateway):
    plain = post_head("/tokenize", len(TOKENIZE), H2C) + TOKENIZE
    chunked = b"POST /tokenize HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n" % H2C
    chunked += b"%x\r\n%b\r\n0\r\n\r\n" % (len(TOKENIZE), TOKENIZE)
    last = post_head("/tokenize", len(TOKENIZE), H2C + b"Connection: close\r\n") + TOKENIZE
    rng = random.Random(0)
    with connect(gateway) as client:
        for request in [plain, chunked] * 10 + [last]:
            at = rng.choice([rng.randrange(len(request)), request.index(b"\r\n\r\n") + 4, 0])
            client.sendall(request[:at])
            time.sleep(0.002)
            client.sendall(request[at:])
            assert read_reply(client) == (200, {"tokens": [64]})


@pytest.mark.parametrize(
    "start",
    [
        b"GET /livez HTTP/1.1\r\nX: " + b"x" * 70_000 + b"\r\n\r\n",
        b"GET /livez HTTP/1.1\r\nX: " + b"x" * (4 << 20),
        b"GET /" + b"x" * (4 << 20),
        b"GET /livez HTTP/1.1\r\n" + b"X: x\r\n" * 300,
        b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: " + b"x" * (4 << 20),
    ],
    ids=["whole", "endless", "url", "many", "trailer"],
)
def test_headers_have_a_size(gateway, start):
    with connect(gateway, start) as client:
        status, reply = read_reply(client)
        assert (status, client.recv(1)) == (431, b"")
    assert "65536 bytes or 256 fields" in reply["error"]["message"]
    assert gateway.http.get("/livez", headers={"Cookie": "x" * 60_000}).is_success


def test_a_request_that_never_ends_is_closed_but_a_slow_reply_is_not(gateway, monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(body, "SILENCE_SECONDS", 0.5)
    gateway.fleet.say("", then="hang")
    prompt = b'{"prompt": "x"}'
    with ExitStack() as stack:
        served, silent, head, upload, second, refused = (
            stack.enter_context(connect(gateway, start))
            for start in (
                post_head("/completion", len(prompt)) + prompt,
                b"",
                PROBE[:-5],
                post_head("/tokenize", 100) + b"{",
                PROBE,
                post_head("/nothing", 100),
            )
        )
        assert (read_reply(second)[0], read_reply(refused)[0]) == (200, 404)
        second.sendall(PROBE[:-5])
        refused.sendall(b"{")
        for client in head, upload, second:
            status, reply = read_reply(client)
            assert status == 408
            assert "within the limit of" in reply["error"]["message"]
        assert [each.recv(1) for each in (silent, head, upload, second, refused)] == [b""] * 5
        assert not gateway.fleet.cancelled
        served.close()
        wait_for(lambda: gateway.fleet.cancelled, "the cancellation")


def test_a_body_that_trickles_has_a_deadline_too(gateway, monkeypatch):
    monkeypatch.setattr(body, "BODY_SECONDS", 0.1)
    with connect(gateway, post_head("/tokenize", 100) + b" ") as client:
        assert read_reply(client)[0] == 408


def test_a_refusal_reaches_a_client_that_first_sends_its_whole_body(gateway):
    request = post_head("/tokenize", 12 << 20, b"Connection: close\r\n") + b"[" * (12 << 20)
    with connect(gateway, request) as client:
        assert (read_reply(client)[0], client.recv(1)) == (400, b"")


def test_the_ipv6_wildcard_takes_both_families():
    if not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    with listen("::", 0) as listener:
        with socket.create_connection(("127.0.0.1", listener.getsockname()[1])):
            client, address = listener.accept()
            client.close()
        assert (listener.family, address[0]) == (socket.AF_INET6, "::ffff:127.0.0.1")


def test_what_is_not_http_gets_a_400(gateway):
    with connect(gateway, b"\x16\x03\x01 hello") as client:
        assert read_reply(client)[1]["error"]["code"] == 400


def test_pipelined_requests_are_answered_up_to_a_limit(gateway):
    with connect(gateway, PROBE * 1000) as client, client.makefile("rb") as replies:
        assert replies.read().count(b"200 OK") == 1 + connection.MAX_PIPELINED


def test_probes_get_in_at_the_limit_of_connections(chat_model, caplog):
    prompt = json.dumps({"prompt": "x"}).encode()
    request = post_head("/completion", len(prompt)) + prompt
    with scripted_gateway(chat_model, max_connections=4) as gateway, ExitStack() as stack:
        gateway.fleet.say(*[""] * 4, then="hang")
        for start in [b"", PROBE[:-5], post_head("/tokenize", 100)] * 4:
            stalled = stack.enter_context(connect(gateway, start))
        with connect(gateway, PROBE) as probe:
            assert read_reply(probe)[0] == 200
        assert "At the limit of 4 connections" in caplog.text

        for count in range(1, 5):
            stack.enter_context(connect(gateway, request))
            wait_for(lambda count=count: len(gateway.fleet.requests) == count, "the request")
        with pytest.raises(ConnectionError):
            read_reply(stalled)
        with connect(gateway, PROBE) as probe:
            assert read_reply(probe)[0] == 200
        with connect(gateway, request) as client:
            status, reply = read_reply(client)
        assert (status, gateway.fleet.cancelled) == (503, [])
        assert "limit of 4 connections" in reply["error"]["message"]
