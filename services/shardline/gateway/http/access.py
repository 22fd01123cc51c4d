"""API keys, and the scope that keeps each key's cached prefixes to itself."""

import hashlib
import hmac
from collections.abc import Iterable


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key.encode()) for key in keys]

    def scope(self, headers: Iterable[tuple[bytes, bytes]]) -> bytes | None:
        """The cache scope of the key that a request presents, or None if it has no valid one."""
        if not self._digests:
            return b""
        for name, value in headers:
            if name == b"authorization" and value[:7].lower() == b"bearer ":
                value = value[7:]
            elif name not in (b"authorization", b"x-api-key"):
                continue
            # Digests have one length, and all are compared, so timing says nothing of any key.
            given = _digest(value.strip())
            if sum(hmac.compare_digest(given, digest) for digest in self._digests):
                return given
        return None


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
