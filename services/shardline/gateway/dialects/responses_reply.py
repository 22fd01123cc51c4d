"""Replies of OpenAI's responses route: output items, and the events that build them."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from shardline.gateway.dialects.base import ErrorDetail, Reply, named_event
from shardline.gateway.generation.choice import Block, Delta

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class OutputText(msgspec.Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[Any] = []


class ReasoningText(msgspec.Struct, tag="reasoning_text"):
    text: str


class MessageItem(msgspec.Struct, tag="message"):
    id: str
    status: Status
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(msgspec.Struct, tag="reasoning"):
    id: str
    status: Status
    content: list[ReasoningText]
    summary: list[Any] = []


class CallItem(msgspec.Struct, tag="function_call"):
    id: str
    status: Status
    call_id: str
    name: str
    arguments: str


Item = MessageItem | ReasoningItem | CallItem


class InputDetails(msgspec.Struct):
    cached_tokens: int
    cache_write_tokens: int = 0  # what OpenAI charges extra for


class OutputDetails(msgspec.Struct):
    reasoning_tokens: int


class ResponseUsage(msgspec.Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class ResponseResult(msgspec.Struct, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Status
    instructions: str | None
    tools: list[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    output: list[Item] = []
    usage: ResponseUsage | None = None
    incomplete_details: dict[str, str] | None = None
    error: dict[str, str] | None = None


_STREAMS = {
    "content": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}


@dataclass
class ResponsesReply(Reply):
    echoed: dict[str, Any]  # the request's fields that a response repeats
    _started: list[Block] = field(default_factory=list)  # the last is still open
    _num_events: int = 0

    def whole(self) -> ResponseResult:
        [choice] = self.choices
        response = self._response(self._final_status())
        response.output = [self._item(i, "completed") for i in range(len(choice.blocks))]
        if response.status == "incomplete":
            response.incomplete_details = {"reason": "max_output_tokens"}
            for last in response.output[-1:]:
                last.status = "incomplete"
        prompt, made = len(choice.request.prompt), len(choice.tokens)
        cached, thought = (
            InputDetails(choice.cached_tokens),
            OutputDetails(choice.reasoning_tokens),
        )
        response.usage = ResponseUsage(prompt, cached, made, thought, prompt + made)
        return response

    def chunk(self, delta: Delta) -> bytes:
        out = b""
        if delta.is_first:
            out += self._event("created", response=self._response("in_progress"))
            out += self._event("in_progress", response=self._response("in_progress"))
        for block, text in delta.texts:
            if block not in self._started[-1:]:
                out += self._close_item("completed")
                out += self._open_item(block)
            if text:
                out += self._text_event("delta", delta=text)
        return out

    def closing(self) -> bytes:
        status = self._final_status()
        return self._close_item(status) + self._event(status, response=self.whole())

    def failure(self, detail: ErrorDetail) -> bytes:
        response = self._response("failed")
        response.error = {"code": "server_error", "message": detail.message}
        # The top-level error is what makes OpenAI's client raise.
        return self._event("failed", response=response, error=detail)

    def _open_item(self, block: Block) -> bytes:
        self._started.append(block)
        index = len(self._started) - 1
        item = self._item(index, "in_progress")
        out = self._event("output_item.added", output_index=index, item=item)
        if block.kind == "call":
            return out
        empty = OutputText("") if block.kind == "content" else ReasoningText("")
        return out + self._item_event("content_part.added", content_index=0, part=empty)

    def _close_item(self, status: Status) -> bytes:
        if not self._started:
            return b""
        index = len(self._started) - 1
        item = self._item(index, status)
        if isinstance(item, CallItem):
            out = self._text_event("done", name=item.name, arguments=item.arguments)
        else:
            out = self._text_event("done", text=item.content[0].text)
            out += self._item_event("content_part.done", content_index=0, part=item.content[0])
        return out + self._event("output_item.done", output_index=index, item=item)

    def _text_event(self, phase: str, **fields: Any) -> bytes:
        kind = self._started[-1].kind
        if kind != "call":
            fields["content_index"] = 0
        if kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{_STREAMS[kind]}.{phase}", **fields)

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        index = len(self._started) - 1
        return self._event(kind, item_id=self._item_id(index), output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._num_events += 1
        return named_event(f"response.{kind}", sequence_number=self._num_events - 1, **fields)

    def _item(self, index: int, status: Status) -> Item:
        """An item in progress is empty, since its text follows in events."""
        block, item_id = self.choices[0].blocks[index], self._item_id(index)
        texts = [] if status == "in_progress" else [block.text]
        if block.kind == "call":
            return CallItem(item_id, status, block.id, block.name, "".join(texts))
        if block.kind == "reasoning":
            return ReasoningItem(item_id, status, [ReasoningText(text) for text in texts])
        return MessageItem(item_id, status, [OutputText(text) for text in texts])

    def _item_id(self, index: int) -> str:
        return f"{_ID_PREFIXES[self.choices[0].blocks[index].kind]}_{self.origin.id}_{index}"

    def _final_status(self) -> Status:
        return "incomplete" if self.choices[0].finish == "length" else "completed"

    def _response(self, status: Status) -> ResponseResult:
        origin = self.origin
        return ResponseResult(
            f"resp_{origin.id}", origin.created, origin.model, status, **self.echoed
        )
