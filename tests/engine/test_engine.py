"""Equivalences through a real engine and real stages."""

import json
import random

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Q

from shardline.engine.grammar import NO_FORCING
from shardline.engine.request import Constraint, Request, Sampling
from tests.api.fuzz_inputs import deep_schema
from tests.engine.rig import running, vector
from tests.support.models import TINY, write_model

VOCAB = 512
GREEDY = Sampling(temperature=0)


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def rows(logprobs):
    table = np.empty((len(logprobs), VOCAB))
    for row, each in zip(table, logprobs, strict=True):
        row[each.top_tokens] = each.top_logprobs
    return table


def mean_kl(expected, got):
    p, q = rows(expected), rows(got)
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def assert_as_alone(single, request, news):
    """The reply's log-probabilities are those of scoring the same tokens on an idle stage."""
    whole = Request(request.prompt + news.tokens, 0, num_logprobs=VOCAB, score_prompt=True)
    (alone,) = single.run(whole)
    assert len(news.tokens) == request.max_tokens
    assert mean_kl(alone.prompt_logprobs[len(request.prompt) - 1 :], news.logprobs) <= 0.02


def lark(rules):
    return Constraint(f"{NO_FORCING}\n{rules}")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder / name, name, kind=Q.Q8_0) for name in ("llama", "qwen35")}


@pytest.fixture(scope="module")
def single(models):
    with running(models["llama"]) as rig:
        yield rig


def test_64_prompts_over_three_stages_match_each_alone_on_one(models, single):
    requests = [
        Request(text(5 + 2 * seed, seed), 8, Sampling(seed), num_logprobs=VOCAB)
        for seed in range(64)
    ]
    with running(models["llama"], cuts=(1, 3)) as rig:
        replies = rig.run(*requests)
        stages = rig.statistics.stages
    for request, news in zip(requests, replies, strict=True):
        assert_as_alone(single, request, news)
    assert mean_kl(replies[0].logprobs, replies[1].logprobs) > 0.2  # so a mix-up would show
    assert all(stage.busy_seconds > 0 and stage.memory_bytes > 0 for stage in stages)
    assert stages[2].link_seconds > 0


@pytest.mark.parametrize("cuts", [(), (2,)])
@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_cached_and_preempted_requests_match_cold_ones(models, family, cuts):
    with running(models[family], cuts, pages=20, max_running=4, step_tokens=48) as rig:
        rig.run(Request(text(110), 1))
        requests = [
            Request(text(100) + text(9, seed), 70, Sampling(seed), num_logprobs=VOCAB)
            for seed in range(1, 5)
        ]
        replies = rig.run(*requests)
        assert [news.cached_tokens for news in replies] == [96] * 4
        assert rig.statistics.counters.preemptions > 0
        for request, news in zip(requests, replies, strict=True):
            assert_as_alone(rig, request, news)


@pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "cuts"), [*((family, ()) for family in TINY), ("qwen35", (2,)), ("llama", (1, 3))]
)
def test_restored_and_cached_turns_match_cold_ones(tmp_path, family, cuts, device):
    def turn(prompt, **more):
        request = Request(prompt, 20, GREEDY, num_logprobs=VOCAB, **more)
        before = rig.statistics.counters.restored_tokens if rig.statistics else 0
        (news,) = rig.run(request)
        return request, news, rig.statistics.counters.restored_tokens - before

    model = write_model(tmp_path / "model.gguf", family, kind=Q.Q8_0)
    with running(model, cuts, 10, 2, snapshots=2, host_pages=500, device=device) as rig:
        prompt = text(70)
        prompt += turn(prompt)[1].tokens + text(25, 1)
        request, cached, from_host = turn(prompt)
        assert cached.cached_tokens >= 80 and not from_host
        assert_as_alone(rig, request, cached)

        for seed in (2, 3):  # these take every page of the device
            turn(text(140, seed))
        assert turn(prompt, cache_scope=b"other")[1].cached_tokens == 0
        request, restored, from_host = turn(prompt + cached.tokens + text(5, 4))
        assert restored.cached_tokens >= 128 == from_host
        assert_as_alone(rig, request, restored)


@pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("family", "cuts"), [("gemma3", ()), ("gpt-oss", (1,))])
def test_a_regenerate_and_a_next_turn_hit_after_the_window_has_moved_on(
    tmp_path, family, cuts, device
):
    model, prompt = write_model(tmp_path / "model.gguf", family, kind=Q.Q8_0), text(170)
    with running(model, cuts, max_running=2, device=device) as rig:
        (first,) = rig.run(Request(prompt, 120, Sampling(1)))  # five windows
        for tokens, cached in ((prompt, 160), (prompt + first.tokens + text(9, 1), 289)):
            request = Request(tokens, 8, Sampling(2), num_logprobs=VOCAB)
            (news,) = rig.run(request)
            assert news.cached_tokens >= cached
            assert_as_alone(rig, request, news)


@pytest.mark.parametrize(
    "more",
    [{}, {"dry_multiplier": 2, "xtc_probability": 0.5, "xtc_threshold": 0.02, "typical_p": 0.9}],
)
def test_a_replay_goes_on_as_if_nothing_had_happened(single, more):
    request = Request(text(30), 20, Sampling(7, repeat_penalty=1.3, repeat_last_n=12, **more))
    (whole,) = single.run(request)
    (rest,) = single.run(request, emitted=whole.tokens[:11])
    assert rest.tokens == whole.tokens[11:]


def test_penalties_see_the_prompt_and_tokens_that_are_still_in_flight(single):
    bias = dict.fromkeys(range(40), 100.0)
    sampling = Sampling(temperature=0, presence_penalty=500, repeat_last_n=-1, logit_bias=bias)
    (news,) = single.run(Request(list(range(20)), 20, sampling))
    assert sorted(news.tokens) == list(range(20, 40))


@pytest.mark.parametrize("allowed", [1, 2])
def test_dry_sees_the_prompt_and_tokens_that_are_still_in_flight(single, allowed):
    """Of eight tokens, the model would soon say some stretch again."""

    def has_repeats(multiplier):
        dry = {"dry_multiplier": multiplier, "dry_allowed_length": allowed}
        sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(range(8), 100.0), **dry)
        tokens = [0, 1, 2, *single.run(Request([0, 1, 2], 25 * allowed, sampling))[0].tokens]
        stretches = [tuple(tokens[i : i + allowed + 1]) for i in range(len(tokens) - allowed)]
        return len(set(stretches)) < len(stretches)

    assert (has_repeats(0), has_repeats(1000)) == (True, False)


def test_the_mean_embedding_is_the_mean_of_the_last_ones(single):
    prompt = text(150)  # more than one chunk
    (mean,) = single.run(Request(prompt, 0, pooling="mean"))
    lasts = single.run(*(Request(prompt[: end + 1], 0, pooling="last") for end in range(150)))
    expected = np.mean([vector(news) for news in lasts], axis=0)
    assert np.linalg.norm(vector(mean) - expected) < 0.02 * np.linalg.norm(expected)


def test_a_grammar_binds_beside_free_requests_and_ends_the_reply(single):
    schema = {"type": "array", "items": {"enum": ["x", "yz"]}, "minItems": 3, "maxItems": 3}
    grammar = lark(
        f"start: %json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    )
    free = Request(text(9), 30, GREEDY)
    bound, beside = single.run(Request(text(9), 99, constraint=grammar), free)
    reply = json.loads(b"".join(single.tokenizer.pieces[token] for token in bound.tokens))
    assert bound.finish == "stop"
    assert len(reply) == 3 and set(reply) <= {"x", "yz"}
    assert beside.tokens == single.run(free)[0].tokens


def test_a_grammar_may_wait_for_a_token_also_in_a_replay(single):
    varied = Sampling(temperature=0, presence_penalty=100)
    free = single.run(Request(text(9), 4, varied))[0].tokens
    assert free[3] not in free[:3]
    constraint = Constraint(lark('start: "abc"').grammar, after_token=free[3])
    request = Request(text(9), 99, varied, constraint=constraint)
    (news,) = single.run(request)
    assert news.tokens == [*free, *single.tokenizer.encode("abc")]
    for cut in (2, 4, 5, 7):
        assert single.run(request, emitted=news.tokens[:cut])[0].tokens == news.tokens[cut:]


def test_a_grammar_that_fails_ends_its_own_request(single):
    broken, sound = single.run(Request([1], 5, constraint=lark("start: missing")), Request([1], 5))
    assert (broken.finish, sound.finish) == ("error", "length")
    assert "missing" in broken.error


def test_a_grammar_that_crashes_its_matcher_ends_its_own_request(single):
    crashing = Request([1], 5, constraint=lark(f"start: %json {json.dumps(deep_schema(900))}"))
    broken, sound = single.run(crashing, Request([1], 5, constraint=lark('start: "ab"')))
    assert (broken.finish, sound.finish) == ("error", "stop")
    assert "32 MiB of stack" in broken.error


def test_logits_that_are_not_finite_fail_one_request_and_taint_no_other(tmp_path):
    def spoil(tensors):
        tensors["token_embd.weight"][2][300] = 0xFF  # NaN in every float type

    with running(write_model(tmp_path / "nan.gguf", kind=Q.F16, edit=spoil), pages=8) as rig:
        sound = Request(text(20), 20, GREEDY, cache_prompt=False)
        (before,) = rig.run(sound)
        spoiled, beside = rig.run(Request([*text(40), 300, *text(20)], 5), sound)
        assert (spoiled.finish, spoiled.tokens) == ("error", [])
        assert beside.tokens == rig.run(sound)[0].tokens == before.tokens  # on the same pages
