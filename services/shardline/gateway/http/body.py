"""Reading a request's JSON, whatever its Content-Type says, within limits on size and time."""

import asyncio
import codecs
import re
from collections.abc import AsyncIterator
from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from shardline.gateway.dialects.surrogates import mend_surrogates
from shardline.gateway.generation.memory import Claim
from shardline.gateway.http.census import Census
from shardline.gateway.text.checks import Check, carry_on
from shardline.gateway.text.errors import RequestError

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 128
MAX_ITEMS = 1 << 21  # of all lists and objects
MAX_OBJECTS = 1 << 19  # strings, lists and objects
BODY_SECONDS = 300.0
SILENCE_SECONDS = 30.0  # within a body

_SLIGHT_BYTES, _SLIGHT_IDS, _SLIGHT_STRINGS = 8 << 10, 1 << 13, 128
_ID_BYTES = len("123456, ")

# How msgspec words a failure.
_PLACE = re.compile(r"(?s)(.*) - at (?:`key` in )?`\$\.?(.*)`")
_MISSING = re.compile(r"Object missing required field `(.*)`")
_QUOTED = 500


async def read_body(request: Request, claim: Claim) -> bytearray:
    """As the body arrives, `claim` grows to cover it both as it is and decoded."""
    body, census = bytearray(), Census()
    async for chunk in _chunks(request):
        body += chunk
        census.add(chunk)
        _check_limits(census)
        claim.resize(census.num_bytes + census.decoded_bytes)
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return body


def is_slight(body: bytearray) -> bool:
    """Whether a plain prompt in it is prepared in less time than a thread takes to start on it.

    Token ids cost far less than text, so they have an allowance of their own.
    """
    if len(body) <= _SLIGHT_BYTES:
        return True
    if len(body) > _SLIGHT_IDS * _ID_BYTES + _SLIGHT_BYTES or b"\\" in body:
        return False
    *parts, rest = body.split(b'"', 2 * _SLIGHT_STRINGS)
    if b'"' in rest:
        return False
    unquoted = b"".join([*parts[::2], rest])
    numeric = len(unquoted) - len(unquoted.translate(None, b"0123456789, "))
    return len(body) - numeric <= _SLIGHT_BYTES and unquoted.count(b",") <= _SLIGHT_IDS


def decode_body(body: bytearray, kind: type[T], check: Check = carry_on) -> T:
    try:
        # Not strict, since some clients write every number as a float.
        return msgspec.json.decode(body, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if mend_surrogates(body, check):
            return decode_body(body, kind, check)
        raise RequestError("body", f"is not valid JSON: {error}") from error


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


def _check_limits(census: Census) -> None:
    if census.num_bytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body passes the size limit of {MAX_BODY_BYTES} bytes")
    if census.deepest > MAX_NESTING:
        raise RequestError("body", f"JSON nesting passes the limit of {MAX_NESTING} levels")
    if census.num_objects > MAX_OBJECTS:
        raise RequestError("body", f"passes the limit of {MAX_OBJECTS} strings, lists and objects")
    if census.num_commas >= MAX_ITEMS:
        raise RequestError("body", f"passes the limit of {MAX_ITEMS} items in lists and objects")


def _name_field(message: str) -> RequestError:
    if len(message) > 2 * _QUOTED:  # It may quote a value of any length.
        message = message[:_QUOTED] + message[-_QUOTED:]
    placed = _PLACE.fullmatch(message)
    problem, field = placed.groups() if placed else (message, "")
    if missing := _MISSING.fullmatch(problem):
        problem, field = "is required", f"{field}.{missing[1]}".lstrip(".")
    return RequestError(field or "body", problem[:1].lower() + problem[1:200])
