"""Reading a request's JSON, whatever its Content-Type says, within limits on size and depth."""

import asyncio
import codecs
import re
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request

from shardline.gateway.text.errors import RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 128
BODY_SECONDS = 300.0
SILENCE_SECONDS = 30.0  # within a body

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
# How msgspec words a failure.
_PLACE = re.compile(r"(?s)(.*) - at (?:`key` in )?`\$\.?(.*)`")
_MISSING = re.compile(r"Object missing required field `(.*)`")


async def read_body(request: Request) -> bytearray:
    body, nesting = bytearray(), _Nesting()
    async for chunk in _chunks(request):
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body passes the size limit of {MAX_BODY_BYTES} bytes")
        if nesting.deepest(chunk) > MAX_NESTING:
            raise RequestError("body", f"JSON nesting passes the limit of {MAX_NESTING} levels")
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return body


async def _chunks(request: Request) -> AsyncIterator[bytes]:
    now, chunks = asyncio.get_running_loop().time, request.stream()
    end = now() + BODY_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(min(now() + SILENCE_SECONDS, end)):
                chunk = await anext(chunks)
        except TimeoutError:
            problem = (
                f"The body did not arrive within the limit of {BODY_SECONDS:g} seconds, "
                f"or paused for {SILENCE_SECONDS:g}"
            )
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        if not chunk:  # Only the last is empty.
            return
        yield chunk


def decode_body(body: bytearray, kind: type[T]) -> T:
    try:
        # Not strict, since some clients write every number as a float.
        return msgspec.json.decode(body, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError("body", f"is not valid JSON: {error}") from error


class _Nesting:
    """Follows the brackets outside strings as a body arrives, before a parser recurses on them."""

    def __init__(self) -> None:
        self._depth = 0
        self._opening = b""  # puts the next chunk inside the string or the escape that is open

    def deepest(self, chunk: bytes) -> int:
        text = (self._opening + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        structure = text.translate(None, _NOT_STRUCTURE)
        self._opening = b'"' * (structure.count(b'"') % 2) + b"\\" * text.endswith(b"\\")
        marks = np.frombuffer(structure, np.uint8)
        changes = _DEPTH_CHANGE[marks[~np.logical_xor.accumulate(marks == ord('"'))]]
        deepest = self._depth + int(changes.cumsum().max(initial=0))
        self._depth += int(changes.sum())
        return deepest


def _name_field(message: str) -> RequestError:
    placed = _PLACE.fullmatch(message)
    problem, field = placed.groups() if placed else (message, "")
    if missing := _MISSING.fullmatch(problem):
        problem, field = "is required", f"{field}.{missing[1]}".lstrip(".")
    return RequestError(field or "body", problem[:1].lower() + problem[1:200])
