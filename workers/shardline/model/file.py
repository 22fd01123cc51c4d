"""One file of a model, held open, and the means to tell whether it is still the same."""

import hashlib
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardline.model.errors import ModelError

_CHUNK_BYTES = 4 << 20  # digests in users' caches depend on this
_THREADS = 4
_REMEMBER_FROM_BYTES = 64 << 20


class Stamp(NamedTuple):
    """Equal stamps mean equal bytes. With no device in it, all hosts of a shared volume agree."""

    inode: int
    size: int
    written: int
    changed: int  # no program can set this time back, but a rename or a chmod moves it too


class ModelFile:
    """It stays this file, whatever is later put at its path."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self.opened = self.stamp()

    def stamp(self) -> Stamp:
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:  # NFS forgets a file that another host has replaced
            raise self._unreadable(error) from error
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def check_unwritten(self) -> None:
        now = self.stamp()
        if (now.size, now.written) != (self.opened.size, self.opened.written):
            raise ModelError(f"{self.path} was written to while it was in use")

    def read(self, start: int, size: int) -> bytes:
        """Unlike a read of a mapping, this survives a file that is cut short."""
        try:
            return os.pread(self._descriptor, size, start)
        except OSError as error:
            raise self._unreadable(error) from error

    def digest(self, advance: Callable[[], None]) -> str:
        """Of every byte. That of a large file is kept in the user's cache, under its stamp.

        `advance` is called every few megabytes.
        """
        self.check_unwritten()
        stamp = self.stamp()
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        note = Path(cache, "shardline/digests", "-".join(map(str, stamp)))
        whole = hashlib.sha256()
        with suppress(OSError):
            if len(known := note.read_bytes()) == whole.digest_size:
                return known.hex()
        starts = range(0, stamp.size, _CHUNK_BYTES)
        with ThreadPoolExecutor(_THREADS, "digest") as threads:
            for index in range(0, len(starts), _THREADS):
                whole.update(b"".join(threads.map(self._hash, starts[index : index + _THREADS])))
                self.check_unwritten()
                advance()
        if stamp.size >= _REMEMBER_FROM_BYTES and self.stamp() == stamp:
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_bytes(whole.digest())
        return whole.hexdigest()

    def _hash(self, start: int) -> bytes:
        return hashlib.sha256(self.read(start, _CHUNK_BYTES)).digest()

    def _unreadable(self, error: OSError) -> ModelError:
        return ModelError(f"{self.path}: {error.strerror}")
