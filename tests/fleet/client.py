"""Requests to a real server, as the fault tests make them."""

import json
import re
import threading

from tests.support.server import wait_for

# Rounding differs between a decode and the replay's prefill, and may flip a near tie. A grammar
# that leaves no choice makes any lost or repeated token show, and must itself survive the replay.
ALPHABET = "abcdefghijklmnopqrstuvwxyz"
SPELLING = {"grammar": f'root ::= "{ALPHABET}"+'}


def body(prompt, tokens, **more):
    """Token ids with a seed, so that any two runs of it must agree."""
    fixed = {"seed": 1, "ignore_eos": True, "cache_prompt": False, "return_tokens": True}
    return {"prompt": prompt, "n_predict": tokens, **fixed, **more}


def complete(server, prompt, tokens, **more):
    return server.client.post("/completion", json=body(prompt, tokens, **more))


def metric(server, name):
    return sum(
        map(float, re.findall(rf"^{name}\S* (\S+)$", server.client.get("/metrics").text, re.M))
    )


def pids(server):
    """Of the first replica's stages, and then of its engine."""
    replica = server.replicas()[0]
    return [*(stage["pid"] for stage in replica["stages"]), replica["engine"]["pid"]]


def wait_for_replacement(server, before, victim):
    """The other workers must keep their processes, and with them their weights."""
    wait_for(lambda: pids(server)[victim] not in (None, before[victim]), "a new process")
    server.wait_all_ready()
    after = pids(server)
    assert [index for index, pid in enumerate(before) if pid != after[index]] == [victim]


class Reader:
    """Reads one streamed completion in the background."""

    def __init__(self, server, prompt, tokens, **more):
        self.events = []
        self._request = body(prompt, tokens, stream=True, **more)
        self._thread = threading.Thread(target=self._read, args=[server], daemon=True)
        self._thread.start()

    def _read(self, server):
        with server.client.stream("POST", "/completion", json=self._request) as response:
            for line in response.iter_lines():
                if line.startswith("data: "):
                    self.events.append(json.loads(line.removeprefix("data: ")))

    @property
    def tokens(self):
        return [token for event in list(self.events) for token in event.get("tokens", [])]

    def wait_for_tokens(self, count):
        wait_for(lambda: len(self.tokens) >= count, f"{count} tokens")

    def join(self):
        self._thread.join(150)
        assert not self._thread.is_alive()
        return self.events[-1]

    def assert_whole(self):
        last = self.join()
        counts = (last["tokens_evaluated"], last["tokens_predicted"], len(self.tokens))
        assert counts == (len(self._request["prompt"]), *[self._request["n_predict"]] * 2)

    def assert_spelled(self):
        """For a request with SPELLING."""
        self.assert_whole()
        text = "".join(event["content"] for event in self.events)
        assert text == (ALPHABET * len(text))[: len(self.tokens)]
