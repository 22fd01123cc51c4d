"""One request's lasting state. All else can be lost and rebuilt from this."""

import asyncio
from collections.abc import Callable

from shardline.engine.request import Request, Update

# Unread tokens and reported alternatives. Past this, a request pauses until its reader is back.
MAX_BACKLOG = 1 << 16


class Stream:
    """Iterating gives all news since the last turn as one `Update`, until one has `finish`."""

    def __init__(
        self,
        request: Request,
        on_cancel: Callable[["Stream"], None],
        on_resume: Callable[["Stream"], None],
    ) -> None:
        self.request = request
        self.emitted: list[int] = []
        self.strikes = 0  # failures that it was present at since its last token
        self.paused = False
        self._on_cancel = on_cancel
        self._on_resume = on_resume
        self._unread: Update | None = None
        self._backlog = 0
        self._admitted = False
        self._ended = False
        self._news = asyncio.Event()

    @property
    def backed_up(self) -> bool:
        return self._backlog > MAX_BACKLOG

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Update:
        while self._unread is None:
            if self._ended:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        update, self._unread, self._backlog = self._unread, None, 0
        if self.paused:
            self.paused = False
            self._on_resume(self)
        return update

    def cancel(self) -> None:
        """Free what the request holds and end the iteration. It is harmless after the end."""
        self._unread = None
        if not self._ended:
            self._ended = True
            self._news.set()
            self._on_cancel(self)

    def deliver(self, update: Update) -> None:
        if update.cached_tokens is not None:
            if self._admitted:  # a replay's admission is no news
                update.cached_tokens = update.queue_seconds = None
            self._admitted = True
        if update.tokens:
            self.emitted += update.tokens
            self.strikes = 0
        if update.finish:
            self._ended, self.paused = True, False
        if self._unread is None:
            self._unread = update
        else:
            self._backlog += len(update.tokens) * (1 + (self.request.num_logprobs or 0))
            _merge(self._unread, update)
        self._news.set()


def _merge(earlier: Update, later: Update) -> None:
    earlier.tokens += later.tokens
    earlier.logprobs += later.logprobs
    earlier.prompt_logprobs += later.prompt_logprobs
    earlier.embedding, earlier.finish, earlier.error = later.embedding, later.finish, later.error
