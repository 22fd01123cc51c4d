"""llama-server's /infill, which editors call for the code at their cursor."""

from typing import Annotated

import msgspec

from shardline.gateway.dialects.native import NativeOptions
from shardline.gateway.dialects.options import MAX_TEXTS, TokenId, check_texts
from shardline.gateway.generation.job import Infill, Job, RawPrompt
from shardline.gateway.text.album import Album


class Snippet(msgspec.Struct):
    text: str
    filename: str | None = None


class InfillRequest(NativeOptions, kw_only=True):
    input_prefix: str | list[TokenId | str]
    input_suffix: str | list[TokenId | str]
    input_extra: Annotated[list[Snippet], msgspec.Meta(max_length=MAX_TEXTS)] | None = None
    prompt: str | None = None  # the cursor's line, up to the cursor

    def job(self, album: Album | None) -> Job:
        infill = Infill(
            _items(self.input_prefix, "input_prefix"),
            _items(self.input_suffix, "input_suffix"),
            self.prompt or "",
            [(each.filename or "tmp", each.text) for each in self.input_extra or ()],
        )
        return self.job_for(infill)


def _items(text: str | list[int | str], field: str) -> RawPrompt:
    items = [text] if isinstance(text, str) else text
    check_texts(items, field)
    return items
