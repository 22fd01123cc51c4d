"""Requests that between them draw every field of a reply."""

_WORDS = "Hi there"
_THOUGHT = "<think>So.</think>Hi"
_CALL = '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
_FUNCTION = {"name": "f", "parameters": _SCHEMA}
_MESSAGES = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100}
_CHAT = _MESSAGES | {"stream_options": {"include_usage": True}}
_INPUT, _PROMPT = {"input": "Hi"}, {"prompt": "Hi"}

# Each is a body and the model's words, and is sent whole and streamed.
_GENERATING = {
    "/v1/chat/completions": {
        "thought": (_CHAT | {"logprobs": True, "top_logprobs": 1}, _THOUGHT),
        "call": (_CHAT | {"tools": [{"type": "function", "function": _FUNCTION}]}, _CALL),
    },
    "/v1/messages": {
        "thought": (_MESSAGES, _THOUGHT),
        "call": (_MESSAGES | {"tools": [{"name": "f", "input_schema": _SCHEMA}]}, _CALL),
        "stopped": (_MESSAGES | {"stop_sequences": ["there"]}, _WORDS),
    },
    "/v1/responses": {
        "thought": (_INPUT, _THOUGHT),
        "call": (_INPUT | {"tools": [{"type": "function", **_FUNCTION}]}, _CALL),
        "cut": (_INPUT | {"max_output_tokens": 1}, _WORDS),
    },
    "/v1/completions": {"cut": (_PROMPT | {"logprobs": 1, "echo": True, "max_tokens": 2}, _WORDS)},
    "/completion": {
        "stopped": (_PROMPT | {"n_probs": 1, "return_tokens": True, "stop": ["there"]}, _WORDS)
    },
}
_OTHERS = {
    "/chat/completions": _CHAT,
    "/responses": _INPUT,
    "/completions": _PROMPT,
    "/v1/messages/count_tokens": _MESSAGES,
    "/apply-template": _MESSAGES,
    "/v1/embeddings": _INPUT,
    "/embedding": {"content": "Hi"},
    "/embeddings": {"content": "Hi"},
    "/tokenize": {"content": "Hi", "with_pieces": True},
    "/detokenize": {"tokens": [100]},
}

# By label: a path, a body and the model's words.
POSTS = {
    **{
        f"{path} {name}{' streamed' * stream}": (path, body | {"stream": stream}, words)
        for path, cases in _GENERATING.items()
        for name, (body, words) in cases.items()
        for stream in (False, True)
    },
    **{path: (path, body, _WORDS) for path, body in _OTHERS.items()},
    "a bad field": ("/v1/completions", _PROMPT | {"top_p": 2}, _WORDS),
    "a long prompt": ("/v1/completions", {"prompt": [100] * 5000}, _WORDS),
}
READS = (
    *("/", "/docs", "/health", "/v1/health", "/livez", "/v1/models", "/models"),
    *("/props", "/slots", "/cluster", "/metrics", "/nowhere"),
)
