"""The official clients against a real server, whose random model only a grammar can steer."""

import json

import anthropic
import numpy as np
import openai
import pytest

from tests.support.server import Server, wait_for

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Bern", "Zürich"]}, "rain": {"type": "boolean"}},
    "required": ["city", "rain"],
    "additionalProperties": False,
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def server(chat_model):
    with Server("-m", chat_model, "-dev", "none", "-t", "1", "-c", "4096") as server:
        yield server


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def is_forecast(value):
    return value["city"] in ("Bern", "Zürich") and type(value["rain"]) is bool and len(value) == 2


def test_a_seeded_reply_is_the_same_streamed_and_whole(gpt):
    own = {"ignore_eos": True, "cache_prompt": False, **NO_THINKING}
    fields = {"model": "m", "messages": HI, "max_tokens": 40, "seed": 1, "extra_body": own}
    whole = gpt.chat.completions.create(**fields)
    chunks = gpt.chat.completions.create(**fields, stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert whole.usage.completion_tokens == 40


def test_a_schema_binds_after_a_thought_that_its_budget_ends(gpt):
    shape = {"type": "json_schema", "json_schema": {"name": "forecast", "schema": SCHEMA}}
    messages = [*HI, {"role": "assistant", "content": "<think>Well"}]
    reply = gpt.chat.completions.create(
        model="m",
        messages=messages,
        response_format=shape,
        seed=0,
        n=2,
        extra_body={"thinking_budget_tokens": 5, "ignore_eos": True},
    )
    for choice in reply.choices:
        assert choice.message.reasoning_content
        assert is_forecast(json.loads(choice.message.content))
        assert choice.finish_reason == "stop"


def test_a_named_tool_is_enforced_in_every_dialect(server, gpt):
    function = {"name": "weather", "parameters": SCHEMA}
    common = {"model": "m", "extra_body": NO_THINKING}
    [choice] = gpt.chat.completions.create(
        messages=HI,
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        **common,
    ).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert is_forecast(json.loads(choice.message.tool_calls[0].function.arguments))

    tools = [{"type": "function", **function}]
    [call] = gpt.responses.create(
        input="Hi", tools=tools, tool_choice="required", parallel_tool_calls=False, **common
    ).output
    assert is_forecast(json.loads(call.arguments))

    with anthropic.Anthropic(base_url=server.url, api_key="none") as claude:
        [block] = claude.messages.create(
            messages=HI,
            max_tokens=200,
            tools=[{"name": "weather", "input_schema": SCHEMA}],
            tool_choice={"type": "tool", "name": "weather"},
            **common,
        ).content
    assert is_forecast(block.input)


def test_a_prompt_s_scores_equal_those_it_was_generated_with(server, gpt):
    body = {"prompt": [5, 6, 7], "n_predict": 20, "n_probs": 1, "ignore_eos": True, "seed": 0}
    made = server.client.post("/completion", json=body).json()["completion_probabilities"]
    prompt = [5, 6, 7, *(entry["id"] for entry in made)]
    reply = gpt.completions.create(model="m", prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    scores = reply.choices[0].logprobs.token_logprobs
    assert scores[3:] == pytest.approx([entry["logprob"] for entry in made], abs=0.2)


def test_embeddings_do_not_depend_on_their_batch(gpt):
    texts = ["a first text", "another one"]
    first, second = (e.embedding for e in gpt.embeddings.create(model="m", input=texts).data)
    [alone] = gpt.embeddings.create(model="m", input=texts[1]).data
    assert np.dot(second, alone.embedding) == pytest.approx(1, abs=0.01)
    assert np.dot(first, second) < 0.95


def test_a_client_that_leaves_frees_its_pages(server):
    def gauge(name):
        lines = server.client.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(name))

    body = {"prompt": "x", "ignore_eos": True, "stream": True}
    before = gauge("llamacpp:tokens_predicted_total")
    with server.client.stream("POST", "/completion", json=body) as reply:
        next(reply.iter_lines())
    wait_for(lambda: 'outcome="cancelled"' in server.log, "the log line")
    wait_for(lambda: gauge("llamacpp:kv_cache_tokens") == 0, "free pages")
    assert gauge("llamacpp:tokens_predicted_total") - before < 4000
