"""The folder of a Ray node's sockets and logs, whatever TMPDIR is and whatever happens to it.

Two properties of /proc/PID/fd/N do the work. It is a short name for an open folder, which keeps
socket paths within their 107 bytes. And it still leads to an open socket that has lost its name.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardline.engine.cluster.errors import ClusterError

_LONGEST_PATH_BYTES = 40  # Ray adds the rest
_ROOM_BYTES = 1 << 20  # for the logs of a few starting processes


class TempFolder:
    def __init__(self, shared: Path | None = None) -> None:
        """Private, unless it is at `shared`, where other programs look for it."""
        self._shared = shared
        self.path = shared or Path(os.environ.get("TMPDIR") or "/tmp")  # for a message
        with self._explained():
            self._descriptor = self._create()
        plain = shared is not None and len(bytes(shared)) <= _LONGEST_PATH_BYTES
        self.address = self.path if plain else _alias(self._descriptor)
        self._folders: list[Path] = []
        self._sockets: dict[Path, int] = {}

    def remember(self, session: str) -> None:
        """Note what a started Ray has made there, so that `mend` can put it back."""
        for path in Path(session).rglob("*"):
            if path.is_socket():
                self._sockets[path] = os.open(path, os.O_PATH)
            elif path.is_dir():
                self._folders.append(path)

    def mend(self) -> None:
        """Undo a temp cleaner's work, and raise unless there is room for a process to start."""
        with self._explained():
            self._restore()
            # Unlike a look at the free space, this meets quotas too.
            with tempfile.TemporaryFile(dir=self.address) as probe:
                os.posix_fallocate(probe.fileno(), 0, _ROOM_BYTES)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _restore(self) -> None:
        if not (self.path.exists() and self.path.samefile(_alias(self._descriptor))):
            descriptor = self._create()
            os.dup2(descriptor, self._descriptor, inheritable=False)
            os.close(descriptor)
        for folder in self._folders:
            folder.mkdir(parents=True, exist_ok=True)
        for path, descriptor in self._sockets.items():
            with suppress(FileExistsError):
                path.symlink_to(_alias(descriptor))

    def _create(self) -> int:
        parent = self._shared or Path(tempfile.gettempdir())
        parent.mkdir(parents=True, exist_ok=True)
        # Never the old name, which another user could have taken by now.
        self.path = self._shared or Path(tempfile.mkdtemp(prefix="shardline-"))
        return os.open(self.path, os.O_PATH)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            variable = "RAY_TMPDIR" if self._shared else "TMPDIR"
            raise ClusterError(
                f"Cannot write to the temporary folder {self.path}: {error.strerror}. "
                f"Make room there, or set {variable} to another."
            ) from error


def _alias(descriptor: int) -> Path:
    return Path("/proc", os.readlink("/proc/self"), "fd", str(descriptor))
