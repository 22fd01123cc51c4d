"""The keys by which full pages are found again. Each stands for a scope and all tokens so far.

The page in which a picture begins adds its digest.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence

from shardline.engine.request import Picture
from shardline.kernels.batch import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def extend_keys(
    keys: list[bytes], tokens: "array[int]", scope: bytes, pictures: Sequence[Picture] = ()
) -> None:
    """Append the keys of further full pages."""
    key = keys[-1] if keys else hashlib.blake2b(scope, digest_size=16).digest()
    marks: dict[int, bytes] = {}
    for picture in pictures:
        index, place = divmod(picture.start, PAGE_TOKENS)
        marks[index] = marks.get(index, b"") + bytes([place]) + picture.digest
    for start in range(len(keys) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        page = tokens[start : start + PAGE_TOKENS].tobytes()
        if pictures:
            page += marks.get(start // PAGE_TOKENS, b"")
        key = hashlib.blake2b(key + page, digest_size=16).digest()
        keys.append(key)


def common_pages(one: list[bytes], other: list[bytes]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda i: one[i] != other[i])
