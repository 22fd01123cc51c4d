"""Small chat templates, one for each way of thinking and of calling tools."""

_TURNS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\nHINT<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}"
    "{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)


def _template(hint, opening):
    return _TURNS.replace("HINT", hint).replace("OPENING", opening)


_NO_THOUGHT = "'<think>\\n\\n</think>\\n\\n'"
# The model may open a thought itself, or the template opens it.
MAY_THINK = _template("Use <tool_call>.", f"{{{{ '' if enable_thinking else {_NO_THOUGHT} }}}}")
OPENS_THOUGHT = _template(
    "Use <tool_call><function=f><parameter=p>.",
    f"{{{{ '<think>\\n' if enable_thinking else {_NO_THOUGHT} }}}}",
)
