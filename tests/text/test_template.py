import pytest

from shardline.gateway.text import sandbox
from shardline.gateway.text.chat import Chat, Message, ToolCall
from shardline.gateway.text.model import TextModel
from shardline.gateway.text.sandbox import RenderError, Template
from shardline.gateway.text.template import ChatTemplate
from shardline.gateway.text.tool_formats import GLM_TAGS, LLAMA_JSON, QWEN_JSON, QWEN_TAGS
from shardline.model.checkpoint import Checkpoint
from shardline.model.errors import ModelError
from tests.support.models import write_model
from tests.support.templates import MAY_THINK, OPENS_THOUGHT

LIST = "{% for m in messages %}CHECK[{{ m.role }}:{{ m.content }}]{% endfor %}"
USER = Message("user", "q")


def render(source, *messages, **variables):
    return ChatTemplate(source).render(Chat(list(messages), variables=variables), {})


@pytest.mark.parametrize(
    ("refuses", "expected"),
    [
        ("false", "[system:a][system:b][user:q][assistant:r][system:c][user:q]"),
        ("not loop.first", "[system:a\n\nb][user:q][assistant:r][user:c\n\nq]"),
        ("true", "[user:a\n\nb\n\nq][assistant:r][user:c\n\nq]"),
    ],
)
def test_system_messages_go_where_the_template_takes_them(refuses, expected):
    check = f"{{{{ raise_exception('no') if m.role == 'system' and {refuses} else '' }}}}"
    start = Message("system", "a"), Message("developer", "b"), USER, Message("assistant", "r")
    prompt = render(LIST.replace("CHECK", check), *start, Message("system", "c"), USER)
    assert prompt.text == expected


@pytest.mark.parametrize(
    ("source", "final", "ending", "thinking"),
    [
        (MAY_THINK, None, "assistant\n", "possible"),
        (MAY_THINK, Message("assistant", "So "), "assistant\nSo ", "over"),
        (MAY_THINK, Message("assistant", "<think>hm"), "assistant\n<think>hm", "open"),
        (MAY_THINK, Message("assistant", "", "hm"), "assistant\n<think>\nhm", "open"),
        (OPENS_THOUGHT, None, "assistant\n<think>\n", "open"),
        (OPENS_THOUGHT, Message("assistant", ""), "assistant\n<think>\n", "open"),
        (OPENS_THOUGHT, Message("assistant", "So"), "assistant\n<think>\n\n</think>\n\nSo", "over"),
        (OPENS_THOUGHT, Message("assistant", "<think>\nhm"), "assistant\n<think>\nhm", "open"),
    ],
)
def test_where_the_reply_starts(source, final, ending, thinking):
    prompt = render(source, Message("user", "<think>"), *filter(None, [final]))
    assert prompt.text.endswith(ending)
    assert prompt.thinking == thinking


def test_thinking_can_be_turned_off():
    assert render(OPENS_THOUGHT, USER, enable_thinking=False).thinking == "over"


def test_a_call_that_was_cut_short_may_come_back_in_the_history():
    call = Message("assistant", tool_calls=(ToolCall("1", "ls", '{"a": '),))
    assert "[ls {}]" in render(MAY_THINK, USER, call, USER).text


def test_json_and_safe_text_are_never_escaped():
    source = "{% generation %}{{ value | tojson | safe + '<' }}{% endgeneration %}"
    assert Template(source).render({"value": {"z": "<é>", "a": 1}}) == '{"z": "<é>", "a": 1}<'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ items.__class__.__mro__ }}", "unsafe"),
        ("{{ items.append(1) }}", "unsafe"),
        (
            "{% for a in items %}{% for b in items %}{% endfor %}{% endfor %}",
            "limit of 0.2 seconds",
        ),
        ("{{ 'a' * 10000000000 }}", "limit of .* characters"),
        ("{% for a in items %}{{ 'a' * 1000000 }}{% endfor %}", "limit of .* characters"),
        ("{{ items | tojson(indent=1000) }}", "limit of .* characters"),
        ("{{ 9 ** 999999999 }}", "out of range"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_runaway_template_is_stopped(monkeypatch, source, cause):
    if "seconds" in cause:
        monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.2)
    with pytest.raises(RenderError, match=cause):
        Template(source).render({"items": [0] * 100_000})


def test_a_template_that_cannot_run_is_refused_at_the_start(tmp_path):
    path = write_model(tmp_path / "m.gguf", layers=1, metadata={"tokenizer.chat_template": "{% if"})
    checkpoint = Checkpoint.open(path)
    with pytest.raises(ModelError, match=r"m\.gguf: the file's chat template is not valid"):
        TextModel.load(checkpoint)
    with pytest.raises(ModelError, match="neither Jinja nor 'chatml'"):
        TextModel.load(checkpoint, "llama3")
    prompt = TextModel.load(checkpoint, "chatml").template.render(Chat([USER]), {})
    assert prompt.text == "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "spelling", "thinking"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", QWEN_JSON, "over"),
        ("Qwen-Qwen3-0.6B", QWEN_JSON, "possible"),
        ("Qwen3-Coder", QWEN_TAGS, "over"),
        ("Qwen3.5-4B", QWEN_TAGS, "open"),
        ("GLM-4.7-Flash", GLM_TAGS, "open"),
        ("meta-llama-Llama-3.1-8B-Instruct", LLAMA_JSON, "over"),
    ],
)
def test_real_templates_are_recognized(shared, name, spelling, thinking):
    source = (shared / f"conformance/templates/{name}.jinja").read_text()
    assert ChatTemplate(source).tool_format == spelling
    prompt = render(source, USER, Message("assistant", "r"), Message("system", "LATE"), USER)
    assert prompt.thinking == thinking
    assert "LATE" in prompt.text
