"""Real models give the tokens of a plain run, whatever is drafted."""

import random
from functools import cache, partial

import pytest
from gguf import GGMLQuantizationType as Q
from msgspec.structs import replace

from shardline.engine.request import Request, Sampling
from shardline.kernels.cpu.backend import CpuBackend
from shardline.kernels.reference.backend import ReferenceBackend
from shardline.model.checkpoint import Checkpoint
from shardline.model.families import read_config
from tests.speculation.scripted import Script, Stages
from tests.support.models import TINY, write_model

CPU = partial(CpuBackend, threads=1)
NGRAMS = {"spec_types": ("ngram-mod",)}
STATEFUL = ["qwen35", "gemma3", "gemma4", "gpt-oss", "lfm2", "nemotron_h_moe"]
SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(seed=5, logit_bias={7: 3.0, 9: float("-inf")}),
    Sampling(seed=6, repeat_penalty=1.4, frequency_penalty=0.5, repeat_last_n=6),
    Sampling(seed=7, top_k=3, dry_multiplier=2, dry_allowed_length=1, xtc_probability=0.5),
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    @cache
    def write(architecture, **shape):
        name = "-".join(map(str, (architecture, *shape.items())))
        return write_model(folder / name, architecture, kind=Q.Q8_0, **shape)

    return write


def requests(seed, tokens=30):
    rng = random.Random(seed)
    prompts = (rng.choices(range(500), k=rng.randrange(3, 40)) for _ in SAMPLINGS)
    return [
        Request(prompt, tokens, sampling, num_logprobs=0)
        for prompt, sampling in zip(prompts, SAMPLINGS, strict=True)
    ]


def assert_same(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert (one.tokens, one.finish) == (other.tokens, other.finish)
        chosen = [[each.chosen for each in news.logprobs] for news in (one, other)]
        assert chosen[0] == pytest.approx(chosen[1], abs=0.05)


def script(asked, replies, **options):
    known = {tuple(r.prompt): news.tokens for r, news in zip(asked, replies, strict=True)}
    return Script(lambda request: known[tuple(request.prompt)], 512, **options)


@pytest.mark.parametrize("cuts", [(), (1, 3)], ids=["one-stage", "three-stages"])
@pytest.mark.parametrize("architecture", TINY)
def test_right_wrong_and_partly_right_drafts(model, architecture, cuts):
    asked = requests(len(architecture))
    config = read_config(Checkpoint.open(model(architecture)))
    cuts = [cut for cut in cuts if cut <= config.last_cut]
    stages = Stages(model(architecture), CPU, cuts, **NGRAMS)
    expected = Stages(model(architecture), CPU).run(*asked)
    for wrong in (0, 0.25, 1):
        stages.restart(script(asked, expected, wrong=wrong))
        assert_same(stages.run(*asked), expected)
        drafted, accepted = stages.counters.draft_tokens, stages.counters.accepted_tokens
        assert drafted > 40
        assert {0: accepted == drafted, 0.25: 0 < accepted < drafted, 1: not accepted}[wrong]


@pytest.mark.parametrize("cuts", [(), (1, 3)], ids=["one-stage", "three-stages"])
@pytest.mark.parametrize(
    "architecture", ["llama", "deepseek2", "qwen35", "gemma3", "lfm2", "nemotron_h_moe"]
)
def test_a_model_as_its_own_draft_is_always_right(model, architecture, cuts):
    """Which it is only if the draft's own pages and state are rolled back and caught up well."""
    path, asked = model(architecture), requests(1, 40)
    expected = Stages(path, CPU).run(*asked)
    stages = Stages(path, CPU, cuts, step_tokens=24, draft_model=path, spec_types=("draft-simple",))
    assert_same(stages.run(*asked), expected)
    assert 0 < stages.counters.accepted_tokens < stages.counters.draft_tokens  # it has no penalties
    turn = replace(asked[0], prompt=[*asked[0].prompt, *expected[0].tokens, 3, 4])
    (news,) = stages.run(turn)
    assert news.cached_tokens >= 32 and news.accepted == news.drafted > 20


@pytest.mark.parametrize("cuts", [(), (1, 3)], ids=["one-stage", "three-stages"])
@pytest.mark.parametrize("architecture", ["deepseek2", "qwen35", "qwen35moe"])
def test_an_mtp_block_changes_no_token(model, architecture, cuts):
    path, asked = model(architecture, mtp=True), requests(2, 20)
    stages = Stages(path, CPU, cuts, spec_types=("draft-mtp",))
    assert_same(stages.run(*asked), Stages(path, CPU).run(*asked))
    assert stages.counters.draft_tokens > 100


@pytest.mark.parametrize("architecture", ["qwen35", "gemma3", "lfm2", "nemotron_h_moe"])
def test_the_reference_rolls_back_too(model, architecture):
    path, asked = model(architecture), requests(3, 20)[:2]
    stages = Stages(path, ReferenceBackend, draft_model=path, spec_types=("draft-simple",))
    got = stages.run(*asked)
    assert_same(got, Stages(path, ReferenceBackend).run(*asked))
    assert got[0].accepted == got[0].drafted > 10


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3", "nemotron_h_moe"])
def test_pre_emption(model, architecture):
    asked = requests(4, 60)
    expected = Stages(model(architecture), CPU).run(*asked)
    stages = Stages(model(architecture), CPU, pages=12, **NGRAMS)
    stages.restart(script(asked, expected))
    assert_same(stages.run(*asked), expected)
    assert stages.counters.preemptions and stages.counters.accepted_tokens


@pytest.mark.parametrize("offset", range(8))
def test_a_stop_token_inside_a_draft_and_the_turn_after_it(model, offset):
    """The state that is cached is that of the verified tokens, and of all of them."""
    path, first = model("qwen35"), Request(list(range(40)), 60, Sampling(seed=1, temperature=2))
    plain, stages = Stages(path, CPU, (2,)), Stages(path, CPU, **NGRAMS)
    (whole,) = plain.run(first)
    first = replace(first, stop_tokens=[whole.tokens[25 + offset]])
    plain.restart()
    (expected,) = plain.run(first)
    second = replace(first, prompt=[*first.prompt, *expected.tokens, 5, 6], max_tokens=8)
    (cold,) = plain.run(replace(second, cache_prompt=False))
    (warm,) = plain.run(second)

    for wrong in (0, 0.3):
        stages.restart(script([first, second], [whole, cold], wrong=wrong, lengths=[7]))
        (got,), (following,) = stages.run(first), stages.run(second)
        assert (got.tokens, got.finish) == (expected.tokens, "stop")
        assert stages.counters.generated_tokens == len(expected.tokens) + len(cold.tokens)
        assert following.tokens == cold.tokens
        assert following.cached_tokens == warm.cached_tokens == len(second.prompt) - 3


@pytest.mark.parametrize("cuts", [(), (1, 3)], ids=["one-stage", "three-stages"])
@pytest.mark.parametrize("architecture", STATEFUL)
def test_the_turn_after_rejected_drafts_hits_the_cache(model, architecture, cuts):
    """The first reply wraps round a window's ring, and stops with drafted rows beyond it."""
    path, sampling = model(architecture), Sampling(seed=1, temperature=2, top_k=0)
    plain, first = Stages(path, CPU), Request(list(range(50)), 70, sampling, num_logprobs=0)
    (whole,) = plain.run(first)
    end = next(i for i in range(55, 70) if whole.tokens[i] not in whole.tokens[:i])
    first = replace(first, stop_tokens=[whole.tokens[end]])
    prompt = [*first.prompt, *whole.tokens[: end + 1], 5, 6]
    second = Request(prompt, 12, sampling, num_logprobs=0)
    (cold,) = plain.run(replace(second, cache_prompt=False))

    last_cut = read_config(Checkpoint.open(path)).last_cut
    stages = Stages(path, CPU, [cut for cut in cuts if cut <= last_cut], **NGRAMS)
    for wrong in (0, 0.3, 1):
        stages.restart(script([first, second], [whole, cold], wrong=wrong, lengths=[7]))
        (got,), (following,) = stages.run(first), stages.run(second)
        assert got.tokens == whole.tokens[: end + 1] and got.drafted > 30
        assert_same([following], [cold])
        assert following.cached_tokens >= len(prompt) - 3


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_request_outgrows_the_draft_model_s_context(model, architecture):
    path, asked = model(architecture), Request(list(range(20)), 60, Sampling(seed=1))
    stages = Stages(
        path, CPU, draft_model=model(architecture, context=40), spec_types=("draft-simple",)
    )
    (news,) = stages.run(asked)
    assert news.tokens == Stages(path, CPU).run(asked)[0].tokens
    assert 10 < news.drafted <= 20


@pytest.mark.parametrize("vocab", [448, 576])
def test_a_draft_model_with_other_padding(model, vocab, tmp_path):
    def padded(size):
        words = [f"w{i}" if i < 440 else f"[PAD{i}]" for i in range(size)]
        metadata = {"tokenizer.ggml.tokens": words}
        return write_model(tmp_path / str(size), vocab=size, metadata=metadata, kind=Q.Q8_0)

    path, asked = padded(512), Request([511, 3, 500, 460], 40, Sampling(seed=1, top_k=0))
    (news,) = Stages(path, CPU, draft_model=padded(vocab), spec_types=("draft-simple",)).run(asked)
    assert news.tokens == Stages(path, CPU).run(asked)[0].tokens and news.drafted > 40


def test_an_imposed_length_keeps_no_stop_token_that_was_not_drawn(model):
    asked = Request([3, 4, 5], 40, Sampling(logit_bias={9: float("-inf")}), stop_tokens=[9])
    stages = Stages(model("llama"), CPU, imposed_length=3, **NGRAMS)
    stages.restart(Script(lambda request: [8, 8, 9] * 20, 512, wrong=0, lengths=[3]))
    (news,) = stages.run(asked)
    assert (len(news.tokens), news.finish) == (40, "length") and news.accepted > 5
