"""A stand-in for the stages, whose tokens depend on what its pages and slots really hold.

So a page or slot that has two owners, or a wrong prefix hit, changes some request's output.
"""

from collections import Counter, deque

import numpy as np

from shardline.engine.plan import ReplicaPlan, StagePlan
from shardline.engine.request import Update
from shardline.engine.scheduling.scheduler import Scheduler
from shardline.engine.statistics import Counters
from shardline.kernels.batch import LAST_SAMPLE, NO_TOKEN, PAGE_TOKENS, Limits
from shardline.worker.wire import StepResult
from tests.engine.contents import Contents
from tests.engine.dry import penalties

VOCAB = 50
SHORT = 0.0002  # seconds of a step that is worth a third in flight
POISON = VOCAB  # a prompt token after which logits are not finite


def make_plan(
    stages=1,
    pages=64,
    running=8,
    step_tokens=64,
    outputs=None,
    snapshots=None,
    context=None,
    state_pages=3,
    host_pages=0,
    device="CPU",
    **more,
):
    """With a number of `snapshots`, the model is recurrent and has spare pages for that many."""
    state_pages = 0 if snapshots is None else state_pages
    spare = (snapshots or 0) * (state_pages + 1)
    limits = Limits(
        step_tokens,
        outputs or running,
        pages + spare,
        running,
        context or pages * PAGE_TOKENS,
        snapshot_pages=state_pages,
        host_pages=host_pages,
    )
    layers = tuple(StagePlan(device, range(i, i + 1), 0) for i in range(stages))
    return ReplicaPlan(layers, limits, spare, **more)


def choose(history, seed, counts, repeats):
    if POISON in history:
        return NO_TOKEN
    if repeats and len(history) % 5:  # a loop, so that there are more repeats to find
        return max(repeats, key=lambda token: (round(repeats[token], 3), token))
    sizes = sorted((token, round(penalty, 3)) for token, penalty in repeats.items())
    return hash((tuple(history), seed, tuple(sorted(counts.items())), tuple(sizes))) % VOCAB


def score(history, token):
    return -float(hash((tuple(history), token)) % 1000)


def expected_tokens(request):
    """What an uninterrupted run of this request alone gives. Past POISON lie pictures' rows."""
    tokens, sampling = list(request.prompt), request.sampling
    while len(tokens) < len(request.prompt) + request.max_tokens:
        counts, text = Counter(), [token for token in tokens if token <= POISON]
        if sampling.repeat_penalty != 1 and sampling.repeat_last_n:
            window = sampling.repeat_last_n
            counts.update(text[-window:] if window > 0 else text)
        repeats = penalties(text, sampling) if sampling.dry_multiplier else {}
        tokens.append(choose(tokens, sampling.seed, counts, repeats))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class Device:
    def __init__(self, plan):
        self.plan = plan
        self.contents = Contents(plan.limits)
        self.last_samples = {}

    def run(self, step):
        batch, limits = step.batch(), self.plan.limits
        counts = batch.sequences["count"]
        assert 0 < len(batch.tokens) == counts.sum() <= limits.step_tokens
        assert max(len(batch.sequences), len(batch.outputs)) <= limits.outputs
        assert list(counts > 1) == sorted(counts > 1)
        assert len(set(batch.sequences["slot"])) == len(batch.sequences)
        tokens = batch.tokens.copy()
        for row, _, _, slot, *_ in batch.sequences.tolist():
            if tokens[row] == LAST_SAMPLE:
                assert len(self.plan.stages) == 1
                tokens[row] = self.last_samples[slot]
        histories = [
            whole[:end].tolist()
            for whole, count in zip(self.contents.run(batch, tokens), counts, strict=True)
            for end in range(len(whole) - count + 1, len(whole) + 1)
        ]
        tokens, logprobs = [], {}
        for index, output in enumerate(batch.outputs):
            history = histories[output["row"]]
            assert output["position"] == len(history) - 1
            tokens.append(self._sample(batch, output, history))
            if output["num_logprobs"] >= 0:
                logprobs[index] = (score(history, tokens[-1]), [], [])
        sums = [
            np.float32([sum(sum(history) for history in histories[start:stop])]).tobytes()
            for start, stop in step.pooled
        ]
        return StepResult(tokens, logprobs, sums)

    def _sample(self, batch, output, history):
        if output["forced"] >= 0:
            return NO_TOKEN if POISON in history else int(output["forced"])
        counts = Counter()
        if output["repeat_penalty"] != 1:
            edits = batch.edits[output["edits"] :][: output["num_edits"]]
            assert len(set(edits["token"])) == len(edits)
            counts.update({token: count for token, count, _ in edits.tolist() if count})
            counts[history[-1]] += 1
        listed = batch.repeats[output["repeats"] :][: output["num_repeats"]].tolist()
        repeats = {token: penalty for after, token, penalty, _ in listed if after == history[-1]}
        token = choose(history, int(output["seed"]), counts, repeats)
        self.last_samples[output["slot"]] = token
        return token


class Replica:
    """A scheduler and its device, which the test moves a step at a time. Each takes `seconds`."""

    def __init__(self, plan, seconds=0.002):
        self.seconds = seconds
        self.counters = Counters()
        self.scheduler = Scheduler(plan, self.counters)
        self.device = Device(plan)
        self.steps = deque()
        self.news = {}

    def add(self, id, request, emitted=(), alone=False):
        self.scheduler.add(id, request, list(emitted), 0.0, alone)
        self.news[id] = Update()
        if request.constraint:
            self.scheduler.set_mask(id, b"")

    def launch(self):
        while step := self.scheduler.schedule(0.0):
            self.steps.append(step)

    def land(self):
        """Returns the ids that wait for a mask."""
        if work := self.steps[0].tower:
            self.steps.popleft()
            self.scheduler.complete_slice(self.device.encode(work), 0.001)
            return []
        unmasked = self.scheduler.complete(self.device.run(self.steps.popleft()), self.seconds)
        for id, update in self.scheduler.take_updates().items():
            news = self.news[id]
            assert news.finish is None
            news.tokens += update.tokens
            news.logprobs += update.logprobs
            news.prompt_logprobs += update.prompt_logprobs
            news.embedding, news.finish, news.error = update.embedding, update.finish, update.error
            if update.cached_tokens is not None:
                assert news.cached_tokens is None
                news.cached_tokens = update.cached_tokens
        return [id for id, _ in unmasked]

    def finish(self):
        self.launch()
        while self.steps:
            self.land()
            self.launch()

    def run(self, request):
        id = len(self.news)
        self.add(id, request)
        self.finish()
        return self.news[id]

    def audit(self):
        audit(self.scheduler, self.device.plan)


def audit(scheduler, plan):
    """Every page and slot is in exactly one place."""
    pool, running, limits = scheduler._pool, scheduler._running + scheduler._settling, plan.limits
    assert Counter(page for each in running for page in each.pages) == pool._holders
    assert pool.held <= plan.pool_pages
    snapshots = []
    for tier, first, held in ((pool.device, 0, pool._holders), (pool.host, limits.pages, ())):
        idle = [item for items in tier.idle for item in items]
        cached = [item for item in idle if isinstance(item, int)]
        own = [item for item in idle if not isinstance(item, int)]
        assert all(page in pool._key_of for page in cached)
        places = [*held, *tier.blank, *tier.draining, *tier.fresh, *cached]
        places += [page for snapshot in own for page in snapshot.pages]
        assert sorted(places) == list(range(first, first + tier.size))
        snapshots += own
    assert Counter(snapshots) == Counter(s for listed in pool.snapshots.values() for s in listed)
    assert len(snapshots) == pool.num_snapshots
    assert {page: key for key, page in pool._page_of.items()} == pool._key_of
    slots = scheduler._cache._free_slots + [each.slot for each in running]
    assert sorted(slots) == list(range(limits.slots))
