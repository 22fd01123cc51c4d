"""Fetching a picture from a host that the operator allows."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import aiohttp
from yarl import URL

from shardline.gateway.pictures.errors import BadPicture
from shardline.gateway.pictures.settings import PictureSettings
from shardline.gateway.pictures.sources import ALLOW_HOST, check_bytes, checked_url

DOWNLOAD_SECONDS = 10.0  # with all redirects
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "Accept": "image/png, image/jpeg, image/webp, image/gif",
    "Accept-Encoding": "identity",
    "User-Agent": "shardline",
}


async def download(address: str, settings: PictureSettings, hold: Callable[[int], None]) -> bytes:
    """`hold` is told of bytes as they arrive, and may raise."""
    try:
        url = URL(checked_url(address))
        async with asyncio.timeout(DOWNLOAD_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                if isinstance(found := await _get(url, settings, hold), bytes):
                    return found
                url = url.join(found)
    except TimeoutError:
        raise BadPicture(f"the download passed the limit of {DOWNLOAD_SECONDS:g} seconds") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise BadPicture(f"the download failed: {error}") from error
    raise BadPicture(f"the download passed the limit of {MAX_REDIRECTS} redirects")


async def _get(url: URL, settings: PictureSettings, hold: Callable[[int], None]) -> bytes | URL:
    """The file, or where it has moved. Each host on the way must be allowed."""
    patterns = matching_hosts(url, settings.media_hosts)
    if not patterns:
        place = f"{url.scheme}://{url.host_port_subcomponent or ''}"
        raise BadPicture(f"this server fetches no pictures from {place[:300]!r}; {ALLOW_HOST}")
    is_named = any("*" not in pattern for pattern in patterns)
    connector = aiohttp.TCPConnector(socket_factory=None if is_named else _public_socket)
    async with (
        aiohttp.ClientSession(connector=connector, auto_decompress=False) as session,
        session.get(url, headers=_HEADERS, allow_redirects=False) as reply,
    ):
        if reply.status in _REDIRECTS and "Location" in reply.headers:
            return URL(reply.headers["Location"])
        if reply.status != 200:
            raise BadPicture(f"the download failed: {url.raw_host} answered {reply.status}")
        check_bytes(reply.content_length or 0, settings)
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            check_bytes(len(data), settings)
            hold(len(chunk))
        return bytes(data)


def matching_hosts(url: URL, patterns: tuple[str, ...]) -> list[str]:
    if url.scheme not in ("http", "https") or not (host := url.host_subcomponent):
        return []
    names = host, f"{host}:{url.port}"
    return [
        pattern
        for pattern in patterns
        if pattern in names or ("*" in pattern and any(fnmatchcase(n, pattern) for n in names))
    ]


def is_public(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    parsed = getattr(parsed, "ipv4_mapped", None) or parsed
    return parsed.is_global and not parsed.is_multicast


def _public_socket(target: tuple[Any, ...]) -> socket.socket:
    """This sees the very address that is connected to, so a name cannot change in between."""
    family, kind, protocol, _, (address, *_) = target
    if not is_public(address):
        raise PermissionError(0, "a * in --media-hosts allows only public addresses; name the host")
    return socket.socket(family, kind, protocol)
