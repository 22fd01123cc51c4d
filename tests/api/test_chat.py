"""Chat as it is on the wire. test_clients.py drives the same routes through official clients."""

import json
import math

import pytest

from shardline.model.errors import ModelError
from tests.api.harness import scripted_gateway, write_chat_model

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "ls"}}]
CALL = '<tool_call>\n{"name": "ls", "arguments": {"n": %d}}\n</tool_call>'


def test_a_stream_has_the_shape_of_llama_server_s(gateway):
    gateway.fleet.say("<think>a</think>b", at_once=9)
    events = gateway.events(CHAT, messages=HI)
    assert [(e["choices"][0]["delta"], e["choices"][0]["finish_reason"]) for e in events[:-1]] == [
        ({"role": "assistant", "content": None}, None),
        ({"reasoning_content": "a"}, None),
        ({"content": "b"}, None),
        ({}, "stop"),
    ]
    assert "timings" in events[-2]
    assert events[-1] == "[DONE]"


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_the_body_is_json_whatever_it_claims(gateway, content_type, bom):
    body = bom + json.dumps({"messages": HI}, indent=1).replace("\n", "\r\n")
    headers = {"Content-Type": content_type} if content_type else {}
    reply = gateway.http.post("/chat/completions", content=body.encode(), headers=headers)
    assert reply.json()["choices"][0]["message"] == {"role": "assistant", "content": "Hello"}


def test_messages_as_clients_send_them(gateway):
    call = {"id": "1", "function": {"name": "ls", "arguments": {"n": 1}}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
        {"role": "assistant", "content": "So"},
    ]
    gateway.post(CHAT, messages=messages)
    assert gateway.fleet.prompt == (
        '<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n[ls {"n": 1}]<|im_end|>\n'
        "<|im_start|>tool\nok<|im_end|>\n<|im_start|>assistant\nSo"
    )


def test_one_bos_and_a_template_s_own_error(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content or raise_exception('Say something.') }}"
    model = write_chat_model(
        tmp_path / "m.gguf", template, **{"tokenizer.ggml.add_bos_token": True}
    )
    with scripted_gateway(model) as gateway:
        gateway.post(CHAT, messages=HI)
        assert gateway.fleet.prompt == "<|im_start|>Hi"
        assert gateway.post("/apply-template", messages=HI) == {"prompt": "Hi"}
        reply = gateway.post("/v1/completions", prompt="Hi", echo=True, logprobs=0, max_tokens=1)
        assert reply["choices"][0]["text"] == "HiH"
        assert reply["choices"][0]["logprobs"]["text_offset"] == [0, 0, 1, 2]
        assert "Say something." in gateway.refusal(CHAT, messages=[{"role": "user"}])["message"]


def test_a_call_can_be_required_of_a_template_without_tools(chat_model):
    with scripted_gateway(chat_model, chat_template="chatml") as gateway:
        gateway.fleet.say(CALL % 1)
        [choice] = gateway.post(CHAT, messages=HI, tools=TOOLS, tool_choice="required")["choices"]
        assert choice["finish_reason"] == "tool_calls"
        assert "<tool_call>" in gateway.fleet.requests[0].constraint.grammar
        assert not gateway.http.get("/props").json()["chat_template_caps"]["supports_tools"]


def test_every_token_has_one_log_probability_streamed_or_not(gateway):
    gateway.fleet.say("<think>é</think>a", "<think>é</think>a")
    fields = {"messages": HI, "logprobs": True, "top_logprobs": 2}
    reply = gateway.post(CHAT, **fields)
    whole = reply["choices"][0]["logprobs"]["content"]
    assert len(whole) == reply["usage"]["completion_tokens"] == 6
    assert (whole[1]["token"], whole[1]["bytes"]) == ("\ufffd", [0xC3])
    choices = [event["choices"][0] for event in gateway.events(CHAT, **fields)[:-1]]
    assert [entry for c in choices for entry in c.get("logprobs", {}).get("content", [])] == whole


def test_without_parallel_calls_the_reply_ends_at_the_first(gateway):
    gateway.fleet.say(CALL % 1 + CALL % 2, then="hang")
    [choice] = gateway.post(CHAT, messages=HI, tools=TOOLS, parallel_tool_calls=False)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert [c["function"]["arguments"] for c in choice["message"]["tool_calls"]] == ['{"n": 1}']


def test_a_call_cut_by_the_limit_finishes_with_length(gateway):
    gateway.fleet.say(CALL % 1)
    [choice] = gateway.post(CHAT, messages=HI, tools=TOOLS, max_tokens=34)["choices"]
    assert choice["finish_reason"] == "length"


def test_tool_choice_none_bans_the_opening_tag(gateway):
    gateway.post(CHAT, messages=HI, tools=TOOLS, tool_choice="none")
    tag = gateway.fleet.tokenizer.markup_tokens["<tool_call>"]
    assert gateway.fleet.requests[0].sampling.logit_bias == {tag: -math.inf}


def test_a_grammar_waits_for_the_end_of_an_open_thought(thinker):
    fields = {"messages": HI, "response_format": {"type": "json_object"}}
    thinker.post(CHAT, **fields)
    thinker.post(CHAT, **fields, reasoning_effort="none")
    waits = [request.constraint.after_token for request in thinker.fleet.requests]
    assert waits == [thinker.fleet.tokenizer.markup_tokens["</think>"], None]


@pytest.mark.parametrize("at_once", [1, 100])
def test_a_thought_is_ended_at_its_budget(thinker, at_once):
    thinker.fleet.say("abcdefgh", then="hang", at_once=at_once)
    thinker.fleet.say("{}")
    reply = thinker.post(CHAT, messages=HI, thinking_budget_tokens=3, max_tokens=50, json_schema={})
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("abc", "{}")
    assert thinker.fleet.prompt.endswith("<think>\nabc\n</think>\n\n")
    _, second = thinker.fleet.requests
    assert second.max_tokens == 47
    assert second.constraint.after_token is None
    assert len(thinker.fleet.cancelled) == 1


def test_a_thought_s_ending_never_passes_the_context(thinker):
    size = thinker.post(CHAT, messages=HI)["usage"]["prompt_tokens"]
    thinker.fleet.context = size + 5
    [choice] = thinker.post(CHAT, messages=HI, thinking_budget_tokens=3)["choices"]
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("Hel", "length")
    assert all(len(r.prompt) + r.max_tokens <= size + 5 for r in thinker.fleet.requests[1:])


def test_the_tools_that_a_search_found_are_named_in_its_result(gateway):
    found = [{"type": "tool_reference", "tool_name": name} for name in ("Read", "Edit")]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    gateway.post("/v1/messages", messages=[{"role": "user", "content": [result]}])
    assert "tool\nRead\nEdit<|im_end|>" in gateway.fleet.prompt


def test_a_budget_of_nothing_costs_no_second_request(thinker):
    reply = thinker.post(CHAT, messages=HI, thinking_budget_tokens=0)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Hello"}
    assert len(thinker.fleet.requests) == 1


def test_the_server_s_defaults_apply_until_a_request_sets_its_own(chat_model):
    settings = {"reasoning": False, "reasoning_format": "none", "seed": 5, "max_tokens": 2}
    settings |= {"aliases": ("mine", "other"), "api_prefix": "/llm", "grammar": 'root ::= "a"'}
    with scripted_gateway(chat_model, **settings) as gateway:
        assert gateway.post("/llm" + CHAT, messages=HI)["model"] == "mine"
        [request] = gateway.fleet.requests
        assert gateway.fleet.prompt.endswith("</think>\n\n")
        assert (request.sampling.seed, request.max_tokens) == (5, 2)
        assert request.constraint is not None

        gateway.fleet.say("<think>a</think>b")
        own = {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 9}
        reply = gateway.post("/llm" + CHAT, messages=HI, **own)
        assert reply["choices"][0]["message"]["content"] == "<think>a</think>b"
        assert (
            gateway.http.get("/llm/props").json()["default_generation_settings"]["params"]["seed"]
            == 5
        )
        assert gateway.http.get("/health").status_code == 404


def test_a_default_grammar_that_does_not_compile_ends_the_start(chat_model):
    with (
        pytest.raises(ModelError, match="--json-schema: the grammar does not compile"),
        scripted_gateway(chat_model, json_schema={"type": "colour"}),
    ):
        pass
