"""The routes that need the tokenizer or the template, but no replica."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from shardline.gateway.dialects.anthropic import MessagesRequest, TokenCount
from shardline.gateway.dialects.base import encode
from shardline.gateway.dialects.chat import ChatRequest
from shardline.gateway.dialects.options import TokenId
from shardline.gateway.http.body import decode_body, read_body
from shardline.gateway.http.routing import Routes, json_response
from shardline.gateway.http.service import Service

T = TypeVar("T")

# Long lists are written in slices, between which the event loop can take the GIL.
_SLICE_TOKENS = 1 << 14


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

    def add(
        path: str, summary: str, takes: type[T], gives: Any, answer: Callable[[T], object]
    ) -> None:
        async def endpoint(request: Request) -> Response:
            raw = await read_body(request)
            return await service.in_thread(
                lambda: json_response(answer(decode_body(raw, takes))), len(raw)
            )

        routes.add(path, endpoint, summary, takes=takes, gives=gives)

    def tokenize(body: TokenizeRequest) -> object:
        content = [body.content] if isinstance(body.content, str) else body.content
        tokens = tokenizer.encode_mixed(content, "content", body.parse_special)
        if body.add_special:
            tokens = tokenizer.add_special(tokens, eos=True)
        slices = []
        for start in range(0, len(tokens), _SLICE_TOKENS):
            ids = tokens[start : start + _SLICE_TOKENS].tolist()
            items = [_piece(t, tokenizer.pieces[t]) for t in ids] if body.with_pieces else ids
            slices.append(encode(items)[1:-1])
        return {"tokens": msgspec.Raw(b"[%b]" % b",".join(slices))}

    def detokenize(body: DetokenizeRequest) -> Detokenized:
        tokenizer.check(max(body.tokens, default=0), "tokens")
        return Detokenized(tokenizer.decode(body.tokens))

    def apply_template(body: ChatRequest) -> AppliedTemplate:
        """Without the BOS that tokenizing adds, so that the prompt can go to /completion."""
        bos = tokenizer.spell(tokenizer.bos) if tokenizer.add_bos else ""
        return AppliedTemplate(preparer.render(body.chat()).text.removeprefix(bos))

    def count_tokens(body: MessagesRequest) -> TokenCount:
        return TokenCount(len(preparer.tokenize([preparer.render(body.chat()).text], "messages")))

    add("/tokenize", "Text to token ids", TokenizeRequest, Tokens, tokenize)
    add("/detokenize", "Token ids to text", DetokenizeRequest, Detokenized, detokenize)
    add("/apply-template", "A chat's prompt", ChatRequest, AppliedTemplate, apply_template)
    add("/v1/messages/count_tokens", "A chat's size", MessagesRequest, TokenCount, count_tokens)


def _piece(token: int, piece: bytes) -> TokenPiece:
    try:
        return TokenPiece(token, piece.decode())
    except UnicodeDecodeError:
        return TokenPiece(token, list(piece))
