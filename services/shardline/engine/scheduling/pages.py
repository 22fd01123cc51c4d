"""Who holds each KV page, and which token prefixes can be found in pages."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from shardline.kernels.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def extend_keys(keys: list[bytes], tokens: "array[int]", scope: bytes) -> None:
    """Append the keys of further full pages. A key stands for the scope and all tokens so far."""
    key = keys[-1] if keys else hashlib.blake2b(scope, digest_size=16).digest()
    for start in range(len(keys) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        page = tokens[start : start + PAGE_TOKENS]
        key = hashlib.blake2b(key + page.tobytes(), digest_size=16).digest()
        keys.append(key)


class PagePool:
    """A released page stays findable by its key until the pool needs it for something else."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        # Ids from `_fresh` up were never used. They come after `_blank`, since the CPU commits
        # memory only for pages that it has touched.
        self._fresh = 0
        self._blank: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # without a holder, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for key in keys:
            page = self._page_of.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(page in self._holders for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._fresh < self.size:
            page = self._fresh
            self._fresh += 1
        else:
            page, _ = self._cached.popitem(last=False)
            self.forget([page])
        self._holders[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end and what remains can still match.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._blank.append(page)

    def publish(self, keys: Iterable[bytes], pages: Iterable[int]) -> None:
        """Make held pages findable, unless another page already has the same content."""
        for key, page in zip(keys, pages, strict=True):
            if key not in self._page_of:
                self._page_of[key] = page
                self._key_of[page] = key

    def forget(self, pages: Iterable[int]) -> None:
        """Make held pages unfindable."""
        for page in pages:
            if (key := self._key_of.pop(page, None)) is not None:
                del self._page_of[key]
