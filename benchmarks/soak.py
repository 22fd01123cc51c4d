"""Mixed requests from many clients, some of which leave, while workers are killed.

    python -m benchmarks.soak

It fails on any 5xx, lost request or growth of memory. Then it checks, against a stage that does no
work, that ten times the prompt or the queue costs no more than ten times as much.
"""

import argparse
import asyncio
import http.client
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from multiprocessing import Pipe, Process
from pathlib import Path

import aiohttp
import psutil

from benchmarks.ceiling import idle_server
from tests.support.models import write_model
from tests.support.server import Server

ALPHABET = "abcdefghijklmnopqrstuvwxyz"
MEMORY_GROWTH = 1.05  # allowed from the second quarter of the run to the last
SCALING_SLACK = 1.5  # allowed beyond proportion, for noise


class Soak:
    def __init__(self, server, session, requests, seed):
        self.outcomes = Counter()
        self.pauses = []  # after a kill, the longest gap that any stream saw
        self.memory = []  # (bytes of the gateway and Ray, bytes of the workers)
        self._server, self._session = server, session
        self._total = requests
        self._over = False
        self._rng = random.Random(seed)
        self._longest_gap = 0.0

    @property
    def done(self):
        return self.outcomes.total()

    async def client(self):
        history = []
        while not self._over:
            history = history[: self._rng.randrange(200)]
            history += self._rng.choices(range(256), k=self._rng.randrange(1, 60))
            try:
                outcome = await self._request(history)
            except (aiohttp.ClientError, TimeoutError) as error:
                outcome = f"lost: {error!r}"
            self.outcomes[outcome] += 1

    async def _request(self, prompt):
        rng, kind = self._rng, self._rng.random()
        tokens = rng.randrange(1, 48)
        body = {"prompt": prompt, "n_predict": tokens, "ignore_eos": True, "return_tokens": True}
        if kind < 0.05:
            reply = await self._post("/v1/embeddings", {"input": prompt})
            return reply if isinstance(reply, str) else "embedding"
        if kind < 0.15:
            chat = {"messages": [{"role": "user", "content": str(prompt[:20])}], "n": 2}
            reply = await self._post("/v1/chat/completions", chat | {"max_tokens": tokens})
            return reply if isinstance(reply, str) else "chat"
        if kind < 0.35:
            reply = await self._post("/completion", body | {"n_probs": 3, "repeat_penalty": 1.1})
            if isinstance(reply, str):
                return reply
            whole = len(reply["tokens"]) == len(reply["completion_probabilities"]) == tokens
            return "whole" if whole else "lost: tokens"
        if kind < 0.45:
            with suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0, 2)):
                    await self._post("/completion", body | {"n_predict": 900, "stream": kind < 0.4})
            return "left"
        spelled = kind < 0.7  # its grammar leaves no choice, so a lost or repeated token shows
        grammar = {"grammar": f'root ::= "{ALPHABET}"+'} if spelled else {}
        return await self._stream(body | grammar | {"stream": True}, spelled)

    async def _post(self, route, body):
        """The reply, or what went wrong."""
        async with self._session.post(route, json=body) as reply:
            data = await reply.read()
        if not reply.ok:
            return f"lost: status {reply.status}"
        return {} if body.get("stream") else json.loads(data)

    async def _stream(self, body, spelled):
        events, last = [], None
        async with self._session.post("/completion", json=body) as reply:
            if not reply.ok:
                return f"lost: status {reply.status}"
            async for line in reply.content:
                if line.startswith(b"data: "):
                    events.append(json.loads(line[6:]))
                    now = time.monotonic()
                    self._longest_gap, last = max(self._longest_gap, now - (last or now)), now
        count = sum(len(event.get("tokens", ())) for event in events)
        usage = events[-1].get("tokens_evaluated"), events[-1].get("tokens_predicted")
        if count != body["n_predict"] or usage != (len(body["prompt"]), count):
            return f"lost: {events[-1].get('error', 'tokens')}"
        text = "".join(event["content"] for event in events)
        if spelled and not (ALPHABET * len(text)).startswith(text):
            return "lost: text"
        return "streamed"

    async def kill(self, kills):
        """Clients go on until this ends, so every kill comes under load."""
        for turn in range(1, kills + 2):
            while self.done < turn * self._total / (kills + 1):
                await asyncio.sleep(0.1)
            replicas = await self._all_ready()
            if turn > 1:
                self.pauses.append(self._longest_gap)
            workers = [each["pid"] for r in replicas for each in (*r["stages"], r["engine"])]
            self._measure_memory(workers)
            if turn <= kills:
                self._longest_gap = 0.0
                os.kill(self._rng.choice(workers), signal.SIGKILL)
                await asyncio.sleep(0.5)
        self._over = True

    async def _all_ready(self):
        while True:
            replicas = (await (await self._session.get("/cluster")).json())["replicas"]
            if all(replica["state"] == "ready" for replica in replicas):
                return replicas
            await asyncio.sleep(0.1)

    def _measure_memory(self, workers):
        """Shared pages count once: grammar processes are forks, and share most of theirs."""
        sizes = Counter()
        for process in (psutil.Process(self._server.process.pid), *self._server.descendants()):
            with suppress(psutil.NoSuchProcess):
                sizes[process.pid in workers] += process.memory_full_info().pss
        self.memory.append((sizes[False], sizes[True]))


def probe(port, pipe):
    connection, answers = http.client.HTTPConnection("127.0.0.1", port), []
    while not pipe.poll(0.1):
        start = time.monotonic()
        connection.request("GET", "/health")
        reply = connection.getresponse()
        reply.read()
        answers.append((time.monotonic() - start, reply.status))
    pipe.send(answers)


def session_for(server):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    return aiohttp.ClientSession(server.url, connector=connector, timeout=timeout)


async def soak(server, args):
    # From a process of its own, since this one is busy with the clients.
    ours, theirs = Pipe()
    Process(target=probe, args=(server.port, theirs), daemon=True).start()
    async with session_for(server) as session:
        run, start = Soak(server, session, args.requests, args.seed), time.monotonic()
        clients = (run.client() for _ in range(args.clients))
        await asyncio.gather(run.kill(args.kills), *clients)
    print(f"{run.done} requests in {time.monotonic() - start:.0f} s: {dict(run.outcomes)}")
    if run.pauses:
        median, worst = statistics.median(run.pauses), max(run.pauses)
        print(
            f"longest gap in a stream, after each kill: median {median:.2f} s, worst {worst:.2f} s"
        )
    ours.send("stop")
    times, statuses = zip(*ours.recv(), strict=True)
    centiles = statistics.quantiles([1e3 * seconds for seconds in times], n=100, method="inclusive")
    print(
        f"/health: median {centiles[49]:.0f} ms, 99% within {centiles[98]:.0f} ms, "
        f"worst {1e3 * max(times):.0f} ms"
    )
    passed = not any(outcome.startswith("lost") for outcome in run.outcomes)
    passed &= set(statuses) == {200}
    quarter = max(len(run.memory) // 4, 1)
    for name, sizes in zip(
        ("gateway and Ray", "workers"), zip(*run.memory, strict=True), strict=True
    ):
        early, late = map(statistics.mean, (sizes[: 2 * quarter][-quarter:], sizes[-quarter:]))
        print(f"memory of {name}: {early / 2**20:.0f} MiB, then {late / 2**20:.0f} MiB")
        passed &= late <= early * MEMORY_GROWTH
    return passed


async def cost(server, requests, length):
    """CPU seconds and growth of peak memory, in the gateway, engine and stage together."""
    replica = server.replicas()[0]
    pids = server.process.pid, replica["engine"]["pid"], replica["stages"][0]["pid"]
    processes, rng = list(map(psutil.Process, pids)), random.Random(0)
    bodies = [
        json.dumps({"prompt": rng.choices(range(256), k=length), "n_predict": 32})
        for _ in range(requests)
    ]

    def used():
        seconds = sum(sum(each.cpu_times()[:2]) for each in processes)
        return seconds, sum(each.memory_info().rss for each in processes)

    async with session_for(server) as session:

        async def request(body):
            async with session.post("/completion", data=body) as reply:
                reply.raise_for_status()

        seconds, size = used()
        load, peak = asyncio.gather(*map(request, bodies)), size
        while not load.done():
            await asyncio.sleep(0.05)
            peak = max(peak, used()[1])
        await load
    return used()[0] - seconds, peak - size


def scales():
    costs = []
    for requests, length in ((400, 1000), (400, 10_000), (4000, 1000)):
        with idle_server("--max-queue", "4000", "-np", "32") as server:
            seconds, size = asyncio.run(cost(server, requests, length))
        print(f"{requests} prompts of {length} at once: {seconds:.1f} CPU s, +{size >> 20} MiB")
        costs.append((seconds, size))
    usual, *larger = costs
    limit = 10 * SCALING_SLACK
    return all(each[i] <= limit * usual[i] for each in larger for i in range(2))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or write_model(Path(folder) / "tiny.gguf")
        # Either replica has slots for every client, but a pool so small that pre-emption is common.
        flags = ("-dev", "CPU,CPU", "--replicas", "2", "-np", "256", "-c", "16384")
        with Server("-m", model, *flags, echo=False) as server:
            server.wait_all_ready()
            passed = asyncio.run(soak(server, args))
    passed &= scales()
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
