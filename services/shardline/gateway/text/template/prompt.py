"""Rendering a conversation, and telling where in its turn the reply starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat, Message, Tool, ToolCall
from shardline.gateway.text.checks import Check, carry_on
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.sandbox import RenderError, Template
from shardline.gateway.text.template.history import History
from shardline.gateway.text.template.parts import Parts
from shardline.gateway.text.template.reasoning import Reasoning
from shardline.gateway.text.template.tools import Tools
from shardline.gateway.text.thought_formats import THINK_TAGS, recognize_thoughts
from shardline.gateway.text.tool_formats import QWEN_JSON, recognize_format

MAX_ARGUMENT_MARKS = 1 << 20
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Where a reply starts: inside a thought, where the model may open one, or past any. Where a
# reply is a series of messages, those are: in a thought's body, in a header, in the answer's body.
Thinking = Literal["open", "possible", "over"]


@dataclass(frozen=True)
class Prompt:
    text: str
    thinking: Thinking


class ChatTemplate:
    def __init__(
        self, source: str, bos: str = "", eos: str = "", for_tools: "ChatTemplate | None" = None
    ) -> None:
        """Raises `RenderError` unless `source` is valid Jinja.

        `for_tools` takes its place in requests that have tools.
        """
        self.source = source
        self.for_tools = for_tools
        own_format = recognize_format((for_tools or self).source)
        self.has_tools = own_format is not None and "tools" in (for_tools or self).source
        self.tool_format = own_format or QWEN_JSON  # A grammar can force this one on any model.
        own_thoughts = recognize_thoughts(source)
        self.thinks = own_thoughts is not None
        self.thoughts = own_thoughts or THINK_TAGS
        # What ends a thought that the model did not end itself, spaced as in its training.
        close, headers = self.thoughts.close, self.thoughts.headers
        spaced = f"{close}\\n" in source or f"{close}\n\n" in source
        self._thought_ending = f"\n{close}\n\n" if spaced else close
        if headers:
            self._thought_ending = self.thoughts.next_message + headers.answer
        self._thought_key = "thinking" if "message.thinking" in source else "reasoning_content"
        self._template = Template(source)
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._parts = Parts.taken_by(self._attempt_content)
        self._history = History(self._attempt, self.tool_format, self.thoughts)
        self.takes_system = self._history.takes_system
        self._tools = Tools(self._attempt)
        question = [Message("user", "a")]
        self.reasoning = Reasoning(
            source, lambda variables: self._attempt(Chat(question, variables=variables))
        )

    def render(
        self,
        chat: Chat,
        defaults: Mapping[str, object],
        check: Check = carry_on,
        album: Album | None = None,
    ) -> Prompt:
        """The prompt for the next reply, or for the rest of a final assistant message."""
        if chat.tools and self.for_tools:
            return self.for_tools.render(chat, defaults, check, album)
        _check_arguments(chat.messages)
        messages = self._history.fit(chat.messages)
        tools = self._tools.fit(chat.tools)
        last = chat.messages[-1]
        continued = chat.add_generation_prompt and last.role == "assistant" and not last.tool_calls
        chat = replace(chat, messages=messages[:-1] if continued else messages, tools=tools)
        variables = self.reasoning.variables(defaults, chat.variables)
        try:
            text = self._render(chat, variables, check, album)
        except RenderError as error:
            raise RequestError("messages", f"the chat template failed: {error}") from error
        # Messages may hold tags too, so only one at the very end is the template's.
        tags = self.thoughts.open, self.thoughts.close
        ending = next(filter(text[-100:].rstrip().endswith, tags), "")
        started = self._start_reply(ending, last) if continued else ""
        skips_thought = chat.add_generation_prompt and not variables["enable_thinking"]
        if self.thoughts.headers and skips_thought and not started:
            # Such templates have no switch, so the model is given an empty thought.
            closing, thinking = self.end_of_thought(chat)
            return Prompt(text + self.thoughts.open + closing, thinking)
        return Prompt(text + started, self._thinking(ending + started, bool(started)))

    def end_of_thought(self, chat: Chat) -> tuple[str, Thinking]:
        """What closes a thought for the model, and where its reply then stands."""
        if self.thoughts.headers and chat.tools and chat.tool_choice.mode != "none":
            return self.thoughts.next_message, "possible"  # The header says if it is a call.
        return self._thought_ending, "over"

    def _start_reply(self, ending: str, message: Message) -> str:
        """What the model would have written after the prompt to get as far as `message`."""
        thoughts, headers = self.thoughts, self.thoughts.headers
        is_open = ending == thoughts.open
        if is_open and message.content.lstrip().startswith(thoughts.open):
            return message.content.lstrip().removeprefix(thoughts.open).lstrip()
        if is_open:
            thought = message.reasoning
        elif message.reasoning and self.thinks and ending != thoughts.close:
            thought = thoughts.open + ("" if headers else "\n") + message.reasoning
        else:
            return (headers.answer if headers and message.content else "") + message.content
        return thought + self._thought_ending + message.content if message.content else thought

    def _thinking(self, turn: str, started: bool) -> Thinking:
        opening, closing = self.thoughts.open, self.thoughts.close
        if turn.rfind(opening) > turn.rfind(closing):
            return "open"
        return "possible" if self.thinks and not started and closing not in turn else "over"

    def _render(
        self, chat: Chat, given: Mapping[str, object], check: Check, album: Album | None = None
    ) -> str:
        messages = [_message_variable(each, self._thought_key) for each in chat.messages]
        if parts := self._parts:
            for variable, message in zip(messages, chat.messages, strict=True):
                variable["content"] = parts.content(message, album)
        variables = {
            "date_string": datetime.now().strftime("%d %b %Y"),
            **given,
            **self._tokens,
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        if chat.tools:
            variables["tools"] = [_tool_variable(tool) for tool in chat.tools]
        text = self._template.render(variables, check)
        return parts.with_bare_slots(text, album) if parts and album else text

    def _attempt_content(self, content: object) -> str:
        try:
            messages = [{"role": "user", "content": content}]
            return self._template.render({**self._tokens, "messages": messages})
        except RenderError:
            return ""

    def _attempt(self, chat: Chat) -> str | None:
        try:
            return self._render(chat, {"enable_thinking": True, **chat.variables}, carry_on)
        except RenderError:
            return None


def _check_arguments(messages: list[Message]) -> None:
    """Arguments are JSON within a string, where the limits on a body do not see their values."""
    arguments = "".join([call.arguments for message in messages for call in message.tool_calls])
    if sum(map(arguments.count, "[{,")) > MAX_ARGUMENT_MARKS:
        problem = f"the calls' arguments pass the limit of {MAX_ARGUMENT_MARKS} brackets and commas"
        raise RequestError("messages", problem)


def _message_variable(message: Message, thought_key: str) -> dict[str, object]:
    # Templates test for the presence of these keys, so empty ones are left out.
    optional = {
        "reasoning_content": message.reasoning,
        thought_key: message.reasoning,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call_variable(call) for call in message.tool_calls],
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}


def _call_variable(call: ToolCall) -> dict[str, object]:
    function = {"name": call.name, "arguments": call.parsed()}
    return {"type": "function", "function": function, "id": call.id}


def _tool_variable(tool: Tool) -> dict[str, object]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
