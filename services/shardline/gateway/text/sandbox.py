"""Jinja as chat templates expect it, within limits on time and size."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline.gateway.text.checks import Check, carry_on

MAX_RENDER_SECONDS = 3
MAX_RENDERED_CHARACTERS = 32 << 20
_CHECK_SECONDS = 0.005
_BATCH_PARTS = 32


class RenderError(Exception):
    """The template refused its input, failed on it, or passed a limit."""


class Template:
    def __init__(self, source: str) -> None:
        """Raises `RenderError` unless `source` is valid Jinja."""
        try:
            self._template = _Environment().from_string(source)
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise RenderError(str(error)) from error

    def render(self, variables: Mapping[str, object], check: Check = carry_on) -> str:
        try:
            with _watched(check):
                return _join(self._template.generate(variables))
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RenderError(str(error)) from error


class _Environment(ImmutableSandboxedEnvironment):
    # One of these can take any time or memory within a single line.
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        # Nothing is escaped here, and Jinja's `safe` would escape what is later added to it.
        self.filters["safe"] = str
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            return float(left) ** right
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sized):
                _check_size(len(items) * count)
        return left * right


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@contextmanager
def _watched(check: Check) -> Iterator[None]:
    """Interrupt this thread's rendering in time. A loop need call nothing, so trace it."""
    end = time.monotonic() + MAX_RENDER_SECONDS
    due = time.monotonic() + _CHECK_SECONDS

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal due
        if frame.f_code.co_filename != "<template>" and frame.f_code is not _join.__code__:
            return None
        if (now := time.monotonic()) > due:
            if now > end:
                raise TimeoutError(f"rendering passed the limit of {MAX_RENDER_SECONDS} seconds")
            check()
            due = now + _CHECK_SECONDS
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def _join(parts: Iterable[str]) -> str:
    """In batches, so that tracing this loop costs little."""
    parts, kept, size = iter(parts), [], 0
    while batch := list(islice(parts, _BATCH_PARTS)):
        size += sum(map(len, batch))
        _check_size(size)
        kept.append("".join(batch))
    return "".join(kept)


def _check_size(size: int) -> None:
    if size > MAX_RENDERED_CHARACTERS:
        raise OverflowError(f"rendering passed the limit of {MAX_RENDERED_CHARACTERS} characters")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models never saw in training."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    # Indenting is slow, and can make a deep value hundreds of times as large.
    return encoder.encode(value) if encoder.indent is None else _join(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
