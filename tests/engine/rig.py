"""An engine and its stages as threads of the test, joined by their real sockets."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np

from shardline.cli.speculation import with_speculation
from shardline.engine.engine import Engine, EpochSpec
from shardline.engine.grammar import Vocabulary
from shardline.engine.messages import Report, Submit
from shardline.engine.plan import ReplicaPlan, Speculation, StagePlan
from shardline.engine.request import Update
from shardline.engine.statistics import Counters, Load, StageCounters, Statistics
from shardline.gateway.text.model import TextModel
from shardline.kernels.batch import Limits
from shardline.model.checkpoint import Checkpoint
from shardline.model.costs import model_costs
from shardline.model.families import read_config
from shardline.model.projector import open_projector
from shardline.model.rope import RopeOverride
from shardline.worker.channels import Channels, Network
from shardline.worker.stage import Stage, StageSpec, Wiring


class Rig:
    def __init__(self, engine, reports, tokenizer):
        self.tokenizer = tokenizer
        self.statistics = None
        self._engine = engine
        self._reports = reports
        self._ids = itertools.count()

    def run(self, *requests, emitted=()):
        """Submit them together. Returns each one's updates, joined."""
        news = {next(self._ids): Update() for _ in requests}
        for id, request in zip(news, requests, strict=True):
            self._engine.send(Submit(id, request, list(emitted)))
        while not all(each.finish for each in news.values()):
            report = self._reports.receive()
            self.statistics = report.statistics
            for id, update in report.updates.items():
                join(news[id], update)
        return list(news.values())


def vector(news):
    return np.frombuffer(news.embedding, np.float32)


def join(news, update):
    news.tokens += update.tokens
    news.logprobs += update.logprobs
    news.prompt_logprobs += update.prompt_logprobs
    news.embedding, news.finish, news.error = update.embedding, update.finish, update.error
    news.drafted += update.drafted
    news.accepted += update.accepted
    if update.cached_tokens is not None:
        news.cached_tokens = update.cached_tokens


@contextmanager
def running(
    model,
    cuts=(),
    pages=512,
    max_running=64,
    step_tokens=128,
    snapshots=4,
    host_pages=0,
    device="CPU",
    mmproj=None,
    **flags,
):
    """`cuts` are the layers at which later stages begin, and `flags` the options of speculation."""
    checkpoint = Checkpoint.open(model)
    config = read_config(checkpoint)
    tokenizer = TextModel.load(checkpoint).tokenizer
    costs = model_costs(checkpoint, config)
    speculation = with_speculation(flags, checkpoint, costs)[0] if flags else Speculation()
    state_pages = costs.snapshot_pages
    spare = snapshots * (state_pages + 1) * config.recurrent
    limits = Limits(step_tokens, max_running, pages + spare, max_running, min(pages * 16, 2048))
    limits = replace(
        limits, snapshot_pages=state_pages, host_pages=host_pages, drafts=speculation.most
    )
    projector = mmproj and open_projector(mmproj, config, 64)
    if projector:
        limits = replace(limits, picture_parts=projector.parts, whole_pictures=projector.whole)
    ranges = [range(*ends) for ends in pairwise([0, *cuts, len(config.layers)])]
    layout = tuple(StagePlan(device, layers, 0) for layers in ranges)
    plan = ReplicaPlan(layout, limits, spare, speculation=speculation, projector=projector)
    with serving(model, plan, tokenizer) as rig:
        yield rig


@contextmanager
def serving(model, plan, tokenizer):
    engine = Engine(Vocabulary(tokenizer.pieces, tokenizer.control_tokens, tokenizer.end_tokens))
    common = {"drafter": plan.speculation.source, "projector": plan.projector}
    stages = [
        Stage(
            StageSpec(
                *(model, RopeOverride(), plan.limits, i, i + 1 == len(plan.stages)),
                *(stage.layers, stage.device, 1),
                **common,
            )
        )
        for i, stage in enumerate(plan.stages)
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(stages) + 1) as threads:
        network = Network(folder)
        channels = Channels(network)
        reports, address = channels.inbox(Report), engine.open(network)
        for stage in stages:
            stage.load()
        inboxes = [stage.open(network) for stage in stages]
        following = [*(each.activations for each in inboxes[1:]), None]
        runs = [
            threads.submit(stage.run, Wiring(address, after, None))
            for stage, after in zip(stages, following, strict=True)
        ]
        statistics = Statistics(Counters(), Load(), [StageCounters() for _ in stages])
        spec = EpochSpec(plan, reports.address, [x.steps for x in inboxes], statistics, 120, 120)
        runs.append(threads.submit(engine.run, spec))
        for run in runs:
            run.add_done_callback(lambda _: channels.stop())
        try:
            reports.receive()  # the first says that it is warm
            yield Rig(channels.outbox(address), reports, tokenizer)
        finally:
            for worker in (engine, *stages):
                worker.stop()
            channels.close()
            assert [run.result() for run in runs] == [None] * len(runs)
