"""Pictures through a real engine and real stages: every way gives what a plain run does."""

import hashlib
from functools import cache

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q
from msgspec.structs import replace

from shardline.engine.request import Picture, Request, Sampling
from shardline.model.shard import Shard
from tests.engine.rig import running
from tests.engine.test_engine import VOCAB, mean_kl, text
from tests.support.models import write_model
from tests.support.stacks import write_tower

# A model, its tower, and the shape of its pictures in rows and in pixels.
KINDS = {
    "deepstack": ("qwen3vl", "qwen3vl", (4, 6), (32, 48)),
    "recurrent": ("qwen35", "qwen35", (6, 4), (48, 32)),
    "whole": ("gemma3", "gemma3", (3, 3), (24, 24)),
    "plain": ("llama", "idefics3", (2, 2), (32, 32)),
}
PLACEHOLDER, FORCED = 300, 7
STEADY = Sampling(temperature=0, logit_bias={FORCED: 100.0})  # so that n-grams are right


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")

    @cache
    def write(kind):
        architecture, tower, *_ = KINDS[kind]
        path = write_model(folder / kind, architecture, kind=Q.F16, mtp=kind == "recurrent")
        return path, write_tower(folder / f"mmproj-{kind}", tower, output=256)

    return write


@pytest.fixture(scope="module")
def start(files):
    def start(kind, **options):
        model, mmproj = files(kind)
        return running(model, mmproj=mmproj, **{"max_running": 32} | options)

    return start


def asking(kind, seed, tokens=46):
    """Two pictures among text. Seeds differ in their pixels alone."""
    *_, grid, size = KINDS[kind]
    prompt, pictures = [], []
    for number, before in enumerate((13, 3)):
        prompt += text(before, number)
        pixels = np.random.default_rng([seed, number]).bytes(3 * size[0] * size[1])
        pictures.append(Picture(len(prompt), grid, size, pixels, hashlib.sha256(pixels).digest()))
        prompt += [PLACEHOLDER] * pictures[-1].rows
    return Request(prompt + text(5), tokens, STEADY, num_logprobs=VOCAB, pictures=tuple(pictures))


def next_turn(request):
    return replace(request, prompt=request.prompt + text(30, 9))


@pytest.fixture(scope="module")
def plain(start):
    """The replies to three seeds, and to the first one's next turn."""

    @cache
    def run(kind):
        asked = [asking(kind, seed) for seed in range(3)]
        with start(kind) as rig:
            cold = (replace(each, cache_prompt=False) for each in (*asked, next_turn(asked[0])))
            return [rig.run(request)[0] for request in cold]

    return run


def assert_same(got, expected):
    for one, other in zip(got, expected, strict=False):
        assert one.finish == "length" and one.tokens == other.tokens
        assert mean_kl(other.logprobs, one.logprobs) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_stages_and_the_cache(start, plain, kind):
    """The cuts part the layers after which features are added, and the chunks part pictures."""
    asked, expected = [asking(kind, seed) for seed in range(3)], plain(kind)
    assert mean_kl(expected[0].logprobs, expected[1].logprobs) > 1e-3
    with start(kind, cuts=(1, 2), step_tokens=12, max_running=3) as rig:
        assert_same(rig.run(*asked), expected)
        (news,) = rig.run(next_turn(asked[0]))
        assert_same([news], expected[3:])
        assert news.cached_tokens >= 16 and rig.statistics.counters.pictures == 6


@pytest.mark.parametrize("kind", ["deepstack", "recurrent", "whole"])
def test_pre_emption_n_grams_and_a_replay(start, plain, kind):
    asked, expected = [asking(kind, seed) for seed in range(3)], plain(kind)
    pages = 2 * -(-len(asked[0].prompt) // 16) + 1
    with start(kind, pages=pages, spec_types=("ngram-mod",), ngram_most=4) as rig:
        assert_same(rig.run(*asked), expected)
        counters = rig.statistics.counters
        assert counters.preemptions and counters.accepted_tokens
        (news,) = rig.run(replace(asked[0], cache_prompt=False), emitted=[FORCED] * 10)
        assert mean_kl(expected[0].logprobs[10:], news.logprobs) < 1e-5


@pytest.mark.parametrize("is_block", [True, False], ids=["mtp", "draft-model"])
def test_a_drafter(files, start, plain, is_block, monkeypatch):
    kind, drafts, draft = "recurrent" if is_block else "deepstack", [], Shard.draft
    request, expected = asking(kind, 0), plain(kind)
    flags = {"spec_types": ("draft-mtp",)}
    if not is_block:
        flags = {"spec_types": ("draft-simple",), "draft_model": files(kind)[0]}
    monkeypatch.setattr("shardline.engine.scheduling.controller.Controller.choose", take_all)
    with start(kind, **flags) as rig:
        monkeypatch.setattr(Shard, "draft", lambda *call: drafts.append(call[1]) or draft(*call))
        (news,) = rig.run(request)
    assert_same([news], expected)
    assert news.drafted and drafts
    for batch in drafts:  # A block shares the model's rope, for which 24 rows are 6 long.
        shifted = (batch.sequences["position"] - 2 * (24 - 6)).tolist()
        assert batch.places["time"].tolist() == (shifted if is_block else [])


def take_all(controller, offers, *costs, **more):
    return [len(offer.chances) for offer in offers]


def test_no_placeholder_is_drafted(start, monkeypatch):
    """The prompt ends as the text before its first picture did."""
    request = asking("deepstack", 0)
    ending = [*request.prompt[:12], FORCED]
    request = replace(request, prompt=[*ending, *request.prompt[13:], *ending[:-1]], max_tokens=8)
    rows, run = [], Shard.results
    monkeypatch.setattr("shardline.engine.scheduling.controller.Controller.choose", take_all)
    with start("deepstack", spec_types=("ngram-mod",)) as rig:
        monkeypatch.setattr(Shard, "results", lambda *c: rows.append(c[1].batch) or run(*c))
        (news,) = rig.run(request)
    drafted = [batch.tokens for batch in rows if batch.sequences["tentative"].any()]
    assert news.drafted and PLACEHOLDER not in np.concatenate(drafted)
