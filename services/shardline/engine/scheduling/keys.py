"""The keys by which full pages are found again. Each stands for a scope and all tokens so far.

The page in which a picture begins adds its digest.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from shardline.engine.request import Picture
from shardline.kernels.batch import PAGE_TOKENS

_PAGE = np.dtype((np.void, PAGE_TOKENS * array("i").itemsize))
_BLANK = hashlib.blake2b(digest_size=16)  # A copy is quicker than a new one.


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def extend_keys(
    keys: list[bytes], tokens: "array[int]", scope: bytes, pictures: Sequence[Picture] = ()
) -> None:
    """Append the keys of further full pages."""
    first, stop = len(keys), len(tokens) // PAGE_TOKENS
    if first >= stop:
        return
    key = keys[-1] if keys else hashlib.blake2b(scope, digest_size=16).digest()
    marks: dict[int, bytes] = {}
    for picture in pictures:
        index, place = divmod(picture.start, PAGE_TOKENS)
        marks[index] = marks.get(index, b"") + bytes([place]) + picture.digest
    pages = np.frombuffer(tokens[first * PAGE_TOKENS : stop * PAGE_TOKENS], _PAGE).tolist()
    for index, mark in marks.items():
        if first <= index < stop:
            pages[index - first] += mark
    for page in pages:
        hasher = _BLANK.copy()
        hasher.update(key + page)
        keys.append(key := hasher.digest())


def common_pages(one: list[bytes], other: list[bytes]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda i: one[i] != other[i])
