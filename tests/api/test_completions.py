"""/v1/completions, /completion, and the routes that only handle text."""

import math

import pytest

TEXT = "/v1/completions"


def streamed_text(events):
    return "".join(choice["text"] for event in events[:-1] for choice in event["choices"])


def test_a_whole_reply_has_text_usage_and_timings(gateway):
    reply = gateway.post(TEXT, prompt="abcdefgh", model="any name", unknown_field=1)
    assert reply["choices"] == [
        {"index": 0, "text": "Hello", "logprobs": None, "finish_reason": "stop"}
    ]
    assert reply["usage"] == {
        "prompt_tokens": 8,
        "completion_tokens": 6,
        "total_tokens": 14,
        "prompt_tokens_details": {"cached_tokens": 2},
    }
    timings = reply["timings"]
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (2, 6, 6)
    assert reply["model"] == "chat.gguf"


def test_a_stream_ends_with_usage_timings_and_done(gateway):
    events = gateway.events(TEXT, prompt=[1, 2], stream_options={"include_usage": True})
    assert streamed_text(events) == "Hello"
    assert events[-3]["choices"][0]["finish_reason"] == "stop"
    assert events[-2]["choices"] == []
    assert events[-2]["usage"]["completion_tokens"] == 6
    assert ["timings" in event for event in events[:-1]].count(True) == 1
    assert events[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("data", "text"),
    [("é🙂".encode(), "é🙂"), (b"a\xffb", "a\ufffdb"), (b"a\xf0\x9f", "a\ufffd")],
)
def test_split_characters_wait_and_invalid_bytes_are_replaced(gateway, data, text):
    tokens = [gateway.fleet.tokenizer.pieces.index(bytes([byte])) for byte in data]
    gateway.fleet.say(tokens, tokens)
    assert gateway.post(TEXT, prompt="x")["choices"][0]["text"] == text
    assert streamed_text(gateway.events(TEXT, prompt="x")) == text


@pytest.mark.parametrize("at_once", [1, 100])
def test_a_stop_string_ends_the_reply_at_its_token_and_frees_the_request(gateway, at_once):
    gateway.fleet.say("one END two", then="hang", at_once=at_once)
    reply = gateway.post("/completion", prompt="x", stop=["", "END"], n_probs=1)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("one ", "word", "END")
    assert reply["tokens_predicted"] == len(reply["completion_probabilities"]) == 7
    assert len(gateway.fleet.cancelled) == 1


@pytest.mark.parametrize("max_tokens", [4, None])
def test_text_held_for_a_stop_string_is_sent_at_the_end(gateway, max_tokens):
    gateway.fleet.say("a EN")
    events = gateway.events(TEXT, prompt="x", stop="END", max_tokens=max_tokens)
    assert streamed_text(events) == "a EN"


def test_text_held_for_a_stop_string_is_sent_before_an_error(gateway):
    gateway.fleet.say("a EN", then="error")
    events = gateway.events(TEXT, prompt="x", stop="END")
    assert streamed_text(events) == "a EN"
    assert events[-1]["error"]["message"] == "The worker is gone."


def test_choices_are_ordered_by_prompt_and_have_their_own_seeds(gateway):
    gateway.fleet.say("a", "b", "c", "d")
    reply = gateway.post(TEXT, prompt=["one", [5, 6]], n=2, seed=7)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == list(enumerate("abcd"))
    assert reply["usage"]["prompt_tokens"] == 5
    assert [request.sampling.seed for request in gateway.fleet.requests] == [7, 8, 7, 8]


def test_streamed_choices_all_finish(gateway):
    gateway.fleet.say("short", "a longer one")
    texts = ["", ""]
    for event in gateway.events(TEXT, prompt="x", n=2)[:-1]:
        texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == ["short", "a longer one"]


@pytest.mark.parametrize(("max_tokens", "text"), [(0, "aéb"), (1, "aébH")])
def test_echo_scores_the_prompt(gateway, max_tokens, text):
    reply = gateway.post(TEXT, prompt="aéb", echo=True, logprobs=2, max_tokens=max_tokens)
    [choice] = reply["choices"]
    lists = choice["logprobs"]
    count = 4 + max_tokens
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert lists["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", "H"][:count]
    assert lists["token_logprobs"] == [None] + [-0.5] * (count - 1)
    assert lists["top_logprobs"][3] == {"b": -0.5, "c": -1.5}
    assert lists["text_offset"] == [0, 1, 1, 2, 3][:count]
    assert len(lists["content"]) == reply["usage"]["completion_tokens"] == max_tokens


def test_sampling_fields_reach_the_engine(gateway):
    fields = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 3}
    fields |= {"repeat_penalty": 1.2, "repeat_last_n": 9}
    fields |= {"presence_penalty": 0.3, "frequency_penalty": 0.4}
    bias = [[5, 1.5], [6, False], ["ab", -2]]
    gateway.post(TEXT, prompt="x", logit_bias=bias, ignore_eos=True, cache_prompt=False, **fields)
    [request] = gateway.fleet.requests
    assert {name: getattr(request.sampling, name) for name in fields} == fields
    assert request.sampling.logit_bias == {5: 1.5, 6: -math.inf, 64: -2, 65: -2, 511: -math.inf}
    assert not request.cache_prompt


def test_nulls_and_neutral_samplers_leave_the_defaults(gateway):
    neutral = {"typical_p": 1, "mirostat": 0, "dry_multiplier": 0, "top_n_sigma": -1, "lora": []}
    order = ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    gateway.post(TEXT, prompt="x", temperature=None, top_k=40.0, samplers=order, **neutral)
    sampling = gateway.fleet.requests[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.8, 40, 0.95)


def test_samplers_left_out_of_the_list_are_off(gateway):
    gateway.post(TEXT, prompt="x", samplers=["min_p", "temperature"])
    sampling = gateway.fleet.requests[0].sampling
    assert (sampling.top_k, sampling.top_p, sampling.min_p) == (0, 1.0, 0.05)


def test_max_tokens_beyond_the_context_ends_with_length(gateway):
    gateway.fleet.context = 4
    [choice] = gateway.post(TEXT, prompt="x", max_tokens=10**12)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("Hel", "length")


def test_the_native_reply(gateway):
    reply = gateway.post(
        "/completion", prompt=["a", 65, "c"], n_predict=2, n_probs=3, return_tokens=True
    )
    assert reply["prompt"] == "abc"
    assert (reply["content"], reply["tokens"], reply["stop_type"]) == ("He", [39, 68], "limit")
    first = reply["completion_probabilities"][0]
    assert (first["id"], first["token"], first["bytes"], first["logprob"]) == (39, "H", [72], -0.5)
    assert [top["id"] for top in first["top_logprobs"]] == [39, 40, 41]


def test_the_native_stream_has_no_done(gateway):
    events = gateway.events("/completion", prompt="x")
    assert "".join(event["content"] for event in events) == "Hello"
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert events[-1]["stop_type"] == "eos"


def test_native_prompt_lists_and_response_fields(gateway):
    fields = ["content", "generation_settings/seed", "nothing/here"]
    reply = gateway.post("/completion", prompt=["a", "b"], seed=5, response_fields=fields)
    assert reply == [{"content": "Hello", "generation_settings/seed": 5}] * 2


def test_tokenize_and_detokenize(gateway):
    text = "é<|im_end|>"
    tokens = gateway.post("/tokenize", content=text)["tokens"]
    assert len(tokens) == 3
    assert gateway.post("/detokenize", tokens=tokens) == {"content": text}
    assert len(gateway.post("/tokenize", content=text, parse_special=False)["tokens"]) == 12
    pieces = gateway.post("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [piece["piece"] for piece in pieces] == [[0xC3], [0xA9], "<|im_end|>"]
    assert gateway.post("/tokenize", content="a" * 40_000)["tokens"] == [64] * 40_000
    assert gateway.post("/tokenize")["tokens"] == []
