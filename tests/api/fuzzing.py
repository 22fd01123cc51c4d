"""Sends the fuzzer's requests to a live server, beside steady chat."""

import json
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from tests.api import fuzz_inputs

_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "ignore_eos": True}
_CHAT_PAUSE_SECONDS = 0.05


@dataclass
class Findings:
    outcomes: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)  # each with the seed that makes its request
    chat_seconds: list = field(default_factory=list)


def fuzz(url, seeds, clients, costly_share):
    """Each of `seeds` makes one request. A tenth of their clients leave early."""
    findings, seeds, lock, done = Findings(), iter(seeds), threading.Lock(), threading.Event()

    def next_seed():
        with lock:
            return next(seeds, None)

    def send_inputs():
        for seed in iter(next_seed, None):
            rng = random.Random(seed)
            path, body = fuzz_inputs.request(rng, costly_share)
            outcome = _outcome(http, path, body, patience=0.05 if rng.random() < 0.1 else 120)
            with lock:
                findings.outcomes[outcome] += 1
                if not outcome.startswith(("200", "400", "left")):
                    findings.failures.append((seed, outcome))

    def chat():
        while not done.wait(_CHAT_PAUSE_SECONDS):
            seconds, outcome = time_chat(http)
            findings.chat_seconds.append(seconds)
            if outcome != "200":
                findings.failures.append(("chat", outcome))

    with (
        httpx.Client(base_url=url, trust_env=False) as http,
        ThreadPoolExecutor(clients + 1) as pool,
    ):
        chatting = pool.submit(chat)
        try:
            for sender in [pool.submit(send_inputs) for _ in range(clients)]:
                sender.result()
        finally:
            done.set()
        chatting.result()
    return findings


def time_chat(http):
    start = time.monotonic()
    outcome = _outcome(http, "/v1/chat/completions", _CHAT, patience=120)
    return time.monotonic() - start, outcome


def _outcome(http, path, body, patience):
    """The status, or that of a stream's error event, with the kind of its cause."""
    try:
        reply = http.post(path, json=body, timeout=patience)
    except httpx.TransportError as error:
        has_left = isinstance(error, httpx.TimeoutException) and patience < 1
        return "left" if has_left else repr(error)
    is_stream = reply.headers["Content-Type"] == "text/event-stream"
    last = re.findall(r"(?m)^data: (\{.*)", reply.text)[-1] if is_stream else reply.text
    last = json.loads(last)
    if not (isinstance(last, dict) and last.get("error")):
        return str(reply.status_code)
    error = last["error"]
    cause = error["message"].removeprefix(f"{error.get('param')}: ").partition(": ")[0]
    return f"{error['code']} {re.sub(r'[0-9]+ (?=references|rules|tokens)', '', cause)[:80]}"
