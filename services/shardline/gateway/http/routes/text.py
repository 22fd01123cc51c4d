"""The routes that need the tokenizer or the template, but no replica."""

from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline.gateway.dialects.anthropic import MessagesRequest
from shardline.gateway.dialects.chat import ChatRequest
from shardline.gateway.dialects.gaps import Gaps, encode
from shardline.gateway.dialects.options import TokenId, check_texts
from shardline.gateway.dialects.responses import ResponsesRequest
from shardline.gateway.generation.lanes import Allowance
from shardline.gateway.generation.memory import Claim
from shardline.gateway.http.body import MAX_BODY_BYTES, decode_body, read_body
from shardline.gateway.http.desk import Desk
from shardline.gateway.http.output import Output
from shardline.gateway.http.presence import while_connected
from shardline.gateway.http.routing import Routes
from shardline.gateway.models.service import Service
from shardline.gateway.text.album import Album
from shardline.gateway.text.chat import Chat
from shardline.gateway.text.checks import Check
from shardline.gateway.text.errors import RequestError
from shardline.gateway.text.tokenizer import Ids

T = TypeVar("T")
_ChatBody = ChatRequest | MessagesRequest | ResponsesRequest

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


class TokenCount(msgspec.Struct):
    input_tokens: int


class InputTokens(TokenCount, tag_field="object", tag="response.input_tokens"):
    pass


@dataclass(frozen=True)
class _Answer:
    encoded: bytes
    gaps: Gaps = field(default_factory=Gaps)
    gap_bytes: int = 0  # what the gaps are filled from


class _Delivery(Response):
    def __init__(self, answer: _Answer, writer: Executor) -> None:
        super().__init__()
        self._answer = answer
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with while_connected(receive):
            await Output(send, self._answer.gaps, self._writer).json(self._answer.encoded)


def add_text_routes(routes: Routes, desk: Desk) -> None:
    def add(
        paths: str,
        summary: str,
        takes: type,
        gives: type,
        answer: Callable[[Request, Service, bytearray], Awaitable[_Answer]],
    ) -> None:
        async def endpoint(request: Request) -> Response:
            claim: Claim = request.state.exchange.claim
            raw = await read_body(request, claim)
            service = await desk.opened(request, await desk.named(request, raw))
            async with while_connected(request.receive):
                made = await answer(request, service, raw)
            claim.resize(len(made.encoded) + made.gap_bytes)
            return _Delivery(made, desk.writer)

        routes.add(paths, endpoint, summary, takes=takes, gives=gives)

    def add_plain(
        paths: str,
        summary: str,
        takes: type[T],
        gives: type,
        work: Callable[[Service, T, Check], _Answer],
    ) -> None:
        async def answer(request: Request, service: Service, raw: bytearray) -> _Answer:
            return await desk.lanes.run(
                lambda a: work(service, decode_body(raw, takes, a.check), a.check), len(raw)
            )

        add(paths, summary, takes, gives, answer)

    def tokenize(service: Service, body: TokenizeRequest, check: Check) -> _Answer:
        tokenizer = service.text.tokenizer
        content = [body.content] if isinstance(body.content, str) else body.content
        check_texts(content, "content")
        tokens = tokenizer.encode_mixed(content, "content", body.parse_special, check)
        if body.add_special:
            tokens = tokenizer.add_special(tokens, eos=True)
        gaps, items = Gaps(), _items(tokens, tokenizer.pieces if body.with_pieces else None)
        weight = len(tokens) if body.with_pieces else len(tokens) // 16
        return _Answer(encode(Tokens(gaps.later(items, len(tokens), weight))), gaps, tokens.nbytes)

    def detokenize(service: Service, body: DetokenizeRequest, check: Check) -> _Answer:
        tokenizer = service.text.tokenizer
        tokenizer.check(max(body.tokens, default=0), "tokens")
        if sum(len(tokenizer.pieces[token]) for token in body.tokens) > MAX_BODY_BYTES:
            raise RequestError("tokens", f"their text passes the limit of {MAX_BODY_BYTES} bytes")
        return _Answer(encode(Detokenized(tokenizer.decode(body.tokens))))

    async def apply_template(request: Request, service: Service, raw: bytearray) -> _Answer:
        """Without the BOS that tokenizing adds, so that the prompt can go to /completion."""
        tokenizer = service.text.tokenizer
        bos = tokenizer.spell(tokenizer.bos) if tokenizer.add_bos else ""

        def work(limit: Allowance) -> _Answer:
            chat, album = _chat(service, raw, ChatRequest, limit.check)
            prompt = service.preparer.render(chat, album, limit.check).text.removeprefix(bos)
            return _Answer(encode(AppliedTemplate(album.marked(prompt) if album else prompt)))

        return await desk.lanes.run(work, len(raw))

    def add_count(paths: str, takes: type[_ChatBody], gives: type[TokenCount]) -> None:
        async def count(request: Request, service: Service, raw: bytearray) -> _Answer:
            run, size = desk.lanes.run, len(raw)
            chat, album = await run(lambda limit: _chat(service, raw, takes, limit.check), size)
            pictured, _ = await desk.read_pictures(request, service, album)
            tokens = await run(lambda a: service.preparer.count(chat, pictured, a.check), size)
            return _Answer(encode(gives(tokens)))

        add(paths, "A chat's size", takes, gives, count)

    add_plain("/tokenize", "Text to token ids", TokenizeRequest, Tokens, tokenize)
    add_plain("/detokenize", "Token ids to text", DetokenizeRequest, Detokenized, detokenize)
    add("/apply-template", "A chat's prompt", ChatRequest, AppliedTemplate, apply_template)
    add_count("/v1/messages/count_tokens", MessagesRequest, TokenCount)
    chats, responses = "/chat/completions/input_tokens", "/responses/input_tokens"
    add_count(f"/v1{chats} {chats}", ChatRequest, InputTokens)
    add_count(f"/v1{responses} {responses}", ResponsesRequest, InputTokens)


def _chat(
    service: Service, raw: bytearray, kind: type[_ChatBody], check: Check
) -> tuple[Chat, Album | None]:
    album = service.album()
    return decode_body(raw, kind, check).chat(album), album


def _items(tokens: Ids, pieces: list[bytes] | None) -> Iterator[int | TokenPiece]:
    for start in range(0, len(tokens), _SLICE_TOKENS):
        ids = tokens[start : start + _SLICE_TOKENS].tolist()
        yield from (_piece(token, pieces[token]) for token in ids) if pieces else ids


def _piece(token: int, piece: bytes) -> TokenPiece:
    try:
        return TokenPiece(token, piece.decode())
    except UnicodeDecodeError:
        return TokenPiece(token, list(piece))
