"""Clients and one stage in simulated time."""

import heapq
import itertools
import statistics
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from shardline.engine.request import Request
from shardline.engine.scheduling.scheduler import Scheduler
from shardline.engine.statistics import Counters
from shardline.kernels.cuda.step import padded
from shardline.worker.wire import StepResult

CLIENT_SECONDS = 0.008  # from a reply's end until the next request reaches the engine
ENGINE_SECONDS = 0.001  # from a step's making until the stage can begin it


@dataclass(frozen=True)
class Card:
    decode: float  # seconds for a step of decodes
    full: float  # for one of 2,048 rows

    def seconds(self, rows):
        return self.decode + (self.full - self.decode) * padded(rows) / 2048


@dataclass
class Figures:
    seconds: float = 0.0
    waits: list = field(default_factory=list)  # for first tokens
    gaps: list = field(default_factory=list)
    counters: Counters = field(default_factory=Counters)

    @property
    def median_wait(self):
        return statistics.median(self.waits)

    @property
    def gap_p99(self):
        return sorted(self.gaps)[len(self.gaps) * 99 // 100]


def conversation(seed, shared, added, output, turns):
    """A client: it yields requests, and is sent each one's reply."""
    rng = np.random.default_rng(seed)
    prompt = list(range(shared))
    for _ in range(turns):
        prompt = prompt + rng.integers(48000, size=added).tolist()
        prompt = prompt + (yield Request(prompt, output))


def strangers(seed, prompt, output, rounds):
    rng = np.random.default_rng(seed)
    for _ in range(rounds):
        yield Request(rng.integers(48000, size=prompt).tolist(), output)


def play(plan, card, clients, apart=0.002):
    """The clients begin so many seconds `apart`."""
    figures, ids = Figures(), itertools.count()
    scheduler = Scheduler(plan, figures.counters)
    coming = [(i * apart, next(ids), each, next(each)) for i, each in enumerate(clients)]
    live, flying, now, free_at = {}, deque(), 0.0, 0.0
    while coming or flying:
        if coming and not (flying and flying[0][0] <= coming[0][0]):
            now, id, client, request = heapq.heappop(coming)
            scheduler.add(id, request, [], now)
            live[id] = client, [now]
        else:
            now, outputs, seconds = flying.popleft()
            scheduler.complete(StepResult([2] * outputs), seconds)
        for id, update in scheduler.take_updates().items():
            client, times = live[id]
            times += [now] * len(update.tokens)
            if update.finish:
                figures.waits.append(times[1] - times[0] + CLIENT_SECONDS)
                figures.gaps += [later - earlier for earlier, later in pairwise(times[1:])]
                try:
                    request = client.send([2] * (len(times) - 1))
                except StopIteration:
                    continue
                heapq.heappush(coming, (now + CLIENT_SECONDS, next(ids), client, request))
        while step := scheduler.schedule(now):
            batch = step.batch()
            seconds = card.seconds(len(batch.tokens))
            free_at = max(free_at, now + ENGINE_SECONDS) + seconds
            flying.append((free_at, len(batch.outputs), seconds))
    figures.seconds = now
    return figures
