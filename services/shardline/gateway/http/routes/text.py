"""The routes that need the tokenizer or the template, but no replica."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from shardline.gateway.dialects.anthropic import MessagesRequest, TokenCount
from shardline.gateway.dialects.base import encode
from shardline.gateway.dialects.chat import ChatRequest
from shardline.gateway.dialects.options import TokenId
from shardline.gateway.http.body import decode_body, read_body
from shardline.gateway.http.routing import Routes, json_response
from shardline.gateway.http.service import Service

T = TypeVar("T")
R = TypeVar("R")

_SLICE_TOKENS = 1 << 13


class TokenizeRequest(msgspec.Struct):
    content: str | list[TokenId | str] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class TokenPiece(msgspec.Struct, gc=False):
    id: int
    piece: str | list[int]  # the bytes, where they are not UTF-8


class Tokens(msgspec.Struct):
    tokens: list[int | TokenPiece]


class DetokenizeRequest(msgspec.Struct):
    tokens: list[TokenId] = []


class Detokenized(msgspec.Struct):
    content: str


class AppliedTemplate(msgspec.Struct):
    prompt: str


def add_text_routes(routes: Routes, service: Service) -> None:
    tokenizer, preparer = service.text.tokenizer, service.preparer

    async def in_thread(request: Request, kind: type[T], work: Callable[[T], R]) -> R:
        raw = await read_body(request)
        return await service.in_thread(lambda: work(decode_body(raw, kind)), len(raw))

    def answer(
        path: str, summary: str, takes: type[T], gives: type[R], work: Callable[[T], R]
    ) -> None:
        async def endpoint(request: Request) -> Response:
            return json_response(await in_thread(request, takes, work))

        routes.add(path, endpoint, summary, takes=takes, gives=gives)

    def find_ids(body: TokenizeRequest) -> tuple[NDArray[np.int64], bool]:
        content = [body.content] if isinstance(body.content, str) else body.content
        tokens = tokenizer.encode_mixed(content, "content", body.parse_special)
        if body.add_special:
            tokens = tokenizer.add_special(tokens, eos=True)
        return tokens, body.with_pieces

    async def tokenize(request: Request) -> Response:
        tokens, with_pieces = await in_thread(request, TokenizeRequest, find_ids)
        parts = _write_tokens(tokens, tokenizer.pieces if with_pieces else None)
        return StreamingResponse(parts, media_type="application/json")

    def detokenize(body: DetokenizeRequest) -> Detokenized:
        tokenizer.check(max(body.tokens, default=0), "tokens")
        return Detokenized(tokenizer.decode(body.tokens))

    def apply_template(body: ChatRequest) -> AppliedTemplate:
        """Without the BOS that tokenizing adds, so that the prompt can go to /completion."""
        bos = tokenizer.spell(tokenizer.bos) if tokenizer.add_bos else ""
        return AppliedTemplate(preparer.render(body.chat()).text.removeprefix(bos))

    def count_tokens(body: MessagesRequest) -> TokenCount:
        return TokenCount(len(preparer.tokenize([preparer.render(body.chat()).text], "messages")))

    routes.add("/tokenize", tokenize, "Text to token ids", takes=TokenizeRequest, gives=Tokens)
    answer("/detokenize", "Token ids to text", DetokenizeRequest, Detokenized, detokenize)
    answer("/apply-template", "A chat's prompt", ChatRequest, AppliedTemplate, apply_template)
    answer("/v1/messages/count_tokens", "A chat's size", MessagesRequest, TokenCount, count_tokens)


async def _write_tokens(
    tokens: NDArray[np.int64], pieces: list[bytes] | None
) -> AsyncIterator[bytes]:
    """`Tokens` as JSON, one slice for each turn of the event loop, since there may be millions."""
    yield b'{"tokens":['
    for start in range(0, len(tokens), _SLICE_TOKENS):
        ids = tokens[start : start + _SLICE_TOKENS].tolist()
        items = [_piece(token, pieces[token]) for token in ids] if pieces else ids
        yield (b"," if start else b"") + encode(items)[1:-1]
        await asyncio.sleep(0)
    yield b"]}"


def _piece(token: int, piece: bytes) -> TokenPiece:
    try:
        return TokenPiece(token, piece.decode())
    except UnicodeDecodeError:
        return TokenPiece(token, list(piece))
