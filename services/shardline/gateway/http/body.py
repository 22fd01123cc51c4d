"""Reading a request's JSON, whatever its Content-Type says, within limits on size and depth."""

import codecs
import re
from typing import TypeVar

import msgspec
import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request

from shardline.gateway.text.errors import RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 128

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
# How msgspec words a failure.
_PLACE = re.compile(r"(?s)(.*) - at (?:`key` in )?`\$\.?(.*)`")
_MISSING = re.compile(r"Object missing required field `(.*)`")


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body passes the size limit of {MAX_BODY_BYTES} bytes")
    return body


def decode_body(body: bytearray, kind: type[T]) -> T:
    if _nesting(body) > MAX_NESTING:
        raise RequestError("body", f"JSON nesting passes the limit of {MAX_NESTING} levels")
    try:
        # Not strict, since some clients write every number as a float.
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError("body", f"is not valid JSON: {error}") from error


def _nesting(body: bytearray) -> int:
    """The deepest level of brackets outside strings, found before a parser recurses into it."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    return int(_DEPTH_CHANGE[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0))


def _name_field(message: str) -> RequestError:
    placed = _PLACE.fullmatch(message)
    problem, field = placed.groups() if placed else (message, "")
    if missing := _MISSING.fullmatch(problem):
        problem, field = "is required", f"{field}.{missing[1]}".lstrip(".")
    return RequestError(field or "body", problem[:1].lower() + problem[1:200])
