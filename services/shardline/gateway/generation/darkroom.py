"""Where the pictures of all requests are read and decoded, off the event loop.

That takes two turns. Headers alone give a prompt's length, so no pixel is decoded for a request
that is then refused.
"""

import asyncio
import hashlib
import math
from collections import OrderedDict
from dataclasses import dataclass

from shardline.engine.request import Picture
from shardline.gateway.generation.lanes import Lane, Lanes
from shardline.gateway.generation.memory import Claim
from shardline.gateway.pictures.errors import blaming
from shardline.gateway.pictures.geometry import Layout
from shardline.gateway.pictures.sight import Sight
from shardline.gateway.pictures.sources import is_remote, read_local
from shardline.gateway.text.album import Album, Source

KEPT_BYTES = 256 << 20  # of decoded pictures, since each turn of a conversation brings them again
_DOWNLOADS = 8  # at once, for one request
_PIXEL_BYTES = 4  # in Pillow

Views = tuple[Picture, ...]  # of one picture, and not yet at their places in a prompt


@dataclass(frozen=True)
class Negative:
    """A picture whose header has been read."""

    field: str
    data: bytes
    digest: bytes
    num_pixels: int
    layout: Layout


class Darkroom:
    """Its methods belong to the event loop's thread."""

    def __init__(self) -> None:
        # Large pictures take turns, which bounds the memory of decoding, and hold up no others.
        self._lanes = Lanes(
            Lane("pictures", threads=2, max_bytes=16 << 20, seconds=math.inf),
            Lane("pictures-large", threads=1, max_bytes=math.inf, seconds=math.inf),
        )
        self._kept: OrderedDict[tuple[bytes, bytes, Layout], Views] = OrderedDict()
        self._kept_bytes = 0

    async def read(self, album: Album, sight: Sight, claim: Claim) -> list[Negative]:
        """`claim` grows by their files."""
        negatives: list[Negative] = []
        for start in range(0, len(album.sources), _DOWNLOADS):
            sources = album.sources[start : start + _DOWNLOADS]
            reads = (self._read(source, sight, claim) for source in sources)
            for outcome in await asyncio.gather(*reads, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                negatives.append(outcome)
        return negatives

    async def develop(self, negative: Negative, sight: Sight, scope: bytes) -> Views:
        """As with the prefix cache, a reply's speed tells nothing of another `scope`."""
        key = scope, negative.digest, negative.layout
        if key not in self._kept:
            size = _PIXEL_BYTES * negative.num_pixels
            views = await self._lanes.run(lambda _: _develop(negative, sight), size)
            self._kept_bytes += negative.layout.num_bytes * (key not in self._kept)
            self._kept[key] = views
        self._kept.move_to_end(key)
        views = self._kept[key]
        while self._kept_bytes > KEPT_BYTES:
            (*_, layout), _ = self._kept.popitem(last=False)
            self._kept_bytes -= layout.num_bytes
        return views

    async def _read(self, source: Source, sight: Sight, claim: Claim) -> Negative:
        def hold(size: int) -> None:
            claim.resize(claim.size + size)

        if is_remote(source.url, sight.settings):
            from shardline.gateway.pictures.download import download

            with blaming(source.field):
                data = await download(source.url, sight.settings, hold)
            return await self._lanes.run(lambda _: _negative(source, data, sight), len(data))
        negative = await self._lanes.run(lambda _: _negative(source, None, sight), len(source.url))
        hold(len(negative.data))
        return negative


def _negative(source: Source, downloaded: bytes | None, sight: Sight) -> Negative:
    from shardline.gateway.pictures.decoding import measure  # Pillow would slow every start.

    with blaming(source.field):
        data = read_local(source.url, sight.settings) if downloaded is None else downloaded
        size = measure(data, sight.settings.image_max_pixels)
    digest = hashlib.sha256(data).digest()
    return Negative(source.field, data, digest, math.prod(size), sight.geometry.layout(size))


def _develop(negative: Negative, sight: Sight) -> Views:
    from shardline.gateway.pictures.decoding import develop

    with blaming(negative.field):
        developed = develop(negative.data, sight.settings.image_max_pixels, negative.layout)
    views = []
    for view, pixels in zip(negative.layout.views, developed, strict=True):
        digest = hashlib.sha256(b"%dx%d:" % view.size)
        digest.update(pixels)
        views.append(Picture(0, view.grid[::-1], view.size[::-1], pixels, digest.digest()))
    return tuple(views)
