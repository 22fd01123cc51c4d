"""Costly requests hold up no cheap one, stop when their client leaves, and share bounded memory."""

import json
import random
from contextlib import ExitStack

import psutil
import pytest

from shardline.gateway.dialects import gaps
from shardline.gateway.generation import constraints, memory
from shardline.gateway.text import sandbox
from tests.api.fuzz_inputs import linked_grammar
from tests.api.harness import connect, post_head, read_reply, scripted_gateway
from tests.support.server import is_alive, wait_for

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SLOW_GRAMMAR = linked_grammar(8000, root='"a"')  # takes a minute
# It loops for as long as a request tells it to.
SLOW_TEMPLATE = "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}Hi"


def post(gateway, path, **body):
    data = json.dumps(body).encode()
    return connect(gateway, post_head(path, len(data)) + data)


def costly_processes():
    return [each for each in psutil.Process().children(recursive=True) if each.nice() == 19]


@pytest.fixture(scope="module")
def patient(chat_model):
    """A gateway whose limits on time no test reaches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constraints, "COMPILE_SECONDS", 1000)
        patch.setattr(sandbox, "MAX_RENDER_SECONDS", 1000)
        with scripted_gateway(chat_model, chat_template=SLOW_TEMPLATE) as gateway:
            yield gateway


def test_slow_grammars_hold_up_no_other_request_and_stop_with_their_clients(patient):
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(post(patient, "/completion", prompt="x", grammar=SLOW_GRAMMAR))
        assert patient.post(CHAT, messages=HI)["choices"]
        assert patient.post(CHAT, messages=HI, json_schema={"type": "array"})["choices"]
        [process] = wait_for(costly_processes, "the costly lane")
    wait_for(lambda: not is_alive(process), "its end", timeout=20)
    # This one needs the costly lane, so the others must have left it.
    assert patient.post("/completion", prompt="x", grammar=linked_grammar(500))["content"]


def test_slow_templates_hold_up_no_other_request_and_stop_with_their_clients(patient):
    with ExitStack() as clients:
        for path in [CHAT, "/apply-template"] * 2:
            slow = {"messages": HI, "chat_template_kwargs": {"n": 100_000}}
            clients.enter_context(post(patient, path, **slow))
        assert patient.post(CHAT, messages=HI)["choices"]
        assert patient.post("/tokenize", content="", padding="x" * 300_000) == {"tokens": []}
    assert patient.post("/tokenize", content="", padding="x" * (3 << 20)) == {"tokens": []}


def test_a_grammar_is_refused_at_its_limit_of_time(chat_model, monkeypatch):
    monkeypatch.setattr(constraints, "COMPILE_SECONDS", 0.15)
    with scripted_gateway(chat_model) as gateway:
        error = gateway.refusal("/completion", prompt="x", grammar=SLOW_GRAMMAR)
    assert (
        error["message"] == "grammar: compiling the grammar passes the limit of 0.15 s of CPU time"
    )


def test_stop_strings_at_their_limits_match(gateway):
    stops = [*(f"ab{i}".ljust(1024, "x") for i in range(255)), "a" * 1023 + "b"]
    gateway.fleet.say("a" * 3000 + "b", at_once=100)
    reply = gateway.post("/completion", prompt="x", stop=stops)
    assert (reply["content"], reply["stopping_word"]) == ("a" * (3000 - 1023), stops[-1])


def test_stalled_uploads_fill_a_bounded_memory_and_leave_room_for_small_requests(
    gateway, monkeypatch
):
    monkeypatch.setattr(memory, "ADMISSION_BYTES", 16 << 20)
    large = {"content": "", "padding": "x" * (2 << 20)}
    with ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(
                connect(gateway, post_head("/tokenize", 2 << 20) + b" " * 900_000)
            )
        full = wait_for(lambda: _unless_ok(gateway.http.post("/tokenize", json=large)), "a 429", 20)
        assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        assert "16 MiB" in full.json()["error"]["message"]
        assert gateway.post(CHAT, messages=HI)["choices"]
    wait_for(lambda: gateway.http.post("/tokenize", json=large).is_success, "room")
    with post(gateway, "/tokenize", padding="x" * (5 << 20)) as client:
        assert "limit of 8 MiB" in read_reply(client)[1]["error"]["message"]


def _unless_ok(reply):
    return None if reply.is_success else reply


def test_a_reply_that_outgrows_the_memory_ends_and_gives_all_of_it_back(gateway, monkeypatch):
    monkeypatch.setattr(memory, "ADMISSION_BYTES", 1 << 20)
    monkeypatch.setattr(memory, "REPLY_BYTES", 1 << 20)
    for _ in range(3):
        gateway.fleet.say("x" * 400)
        error = gateway.refusal("/completion", prompt="x", n_probs=512)
        assert "limit of 1 MiB of the gateway's memory" in error["message"]
    assert len(gateway.fleet.cancelled) == 3


def test_a_job_leaves_places_at_the_fleet_for_others(gateway):
    gateway.fleet.say(*[""] * 8, then="hang")
    with post(gateway, "/completion", prompt="x", n=100):
        wait_for(lambda: len(gateway.fleet.requests) >= 8, "its first choices")
        assert gateway.post("/completion", prompt="y")["content"] == "Hello"
        assert len(gateway.fleet.requests) == 2 * gateway.fleet.max_running + 1
    wait_for(lambda: len(gateway.fleet.cancelled) == 8, "the cancellation")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 9, "n": 3}),
        ("/v1/completions", {"prompt": ["aé", "b"], "logprobs": 9, "echo": True}),
        ("/completion", {"prompt": "x", "n_probs": 9, "n": 2, "seed": 0}),
        ("/v1/embeddings", {"input": ["a", "bc", "def"]}),
        ("/tokenize", {"content": "some téxt", "with_pieces": True}),
    ],
)
def test_a_reply_is_the_same_however_much_of_it_is_written_later(
    gateway, monkeypatch, path, body, streamed
):
    def ask():
        gateway.fleet.reset()
        gateway.fleet.say(*["Hello"] * 3, at_once=100)  # so that events are cut alike
        text = gateway.http.post(path, json=body | {"stream": streamed}).text
        events = text.removesuffix("data: [DONE]\n\n").removeprefix("data: ").split("\n\ndata: ")
        return sorted(json.dumps(json.loads(event, object_hook=_timeless)) for event in events)

    at_once = ask()
    assert "error" not in at_once[0]
    for weight in 1, random.Random(path).randrange(2, 40):
        monkeypatch.setattr(gaps, "_AT_ONCE", weight)
        assert ask() == at_once


def _timeless(fields):
    varying = ("created", "timings", "id") if "model" in fields else ()
    return {name: value for name, value in fields.items() if name not in varying}
