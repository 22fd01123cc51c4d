"""One model repository, on the hub or in the standard hub cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors

from shardline.hub.errors import HubError
from shardline.hub.progress import progress_class

log = logging.getLogger(__name__)

LISTING_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Repository:
    name: str
    files: tuple[str, ...]  # when offline, only those in the cache
    offline: bool
    token: str | None

    @classmethod
    def open(cls, name: str, offline: bool, token: str | None) -> "Repository":
        """List the repository. When the hub is out of reach, the cache stands in for it."""
        with _explained(name):
            if offline or hub.is_offline_mode():
                return cls._cached(name, "downloads are off. Run once without --offline")
            try:
                info = hub.model_info(name, token=token, timeout=LISTING_TIMEOUT_SECONDS)
            except errors.RepositoryNotFoundError:
                raise
            except httpx2.HTTPError as error:
                cached = cls._cached(name, f"the hub does not answer: {_first_line(error)}")
                log.warning("The hub does not answer, so %s comes from the cache", name)
                return cached
        return cls(name, tuple(file.rfilename for file in info.siblings or ()), False, token)

    @classmethod
    def _cached(cls, name: str, why: str) -> "Repository":
        try:
            folder = Path(hub.snapshot_download(name, local_files_only=True, allow_patterns=[]))
        except errors.LocalEntryNotFoundError:
            raise HubError(f"{name} is not in the hub cache, and {why}.") from None
        files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return cls(name, tuple(sorted(path.as_posix() for path in files)), True, None)

    def __str__(self) -> str:
        return f"the cached copy of {self.name}" if self.offline else self.name

    def fetch(self, file: str) -> Path:
        """The file's path in the cache, beside the repository's other files."""
        if file not in self.files:
            raise HubError(f"There is no {file} in {self}.")
        with _explained(self.name):
            path = hub.hf_hub_download(
                self.name,
                file,
                token=self.token,
                local_files_only=self.offline,
                tqdm_class=progress_class(),
            )
        return Path(path)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise HubError(f"-hf takes user/repo[:quant], and {name!r} is no repository.") from None
    except errors.GatedRepoError:
        raise HubError(f"{name} is gated: accept its terms on the hub and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise HubError(f"The hub has no {name}. If it is private, set HF_TOKEN.") from None
    except (OSError, httpx2.HTTPError) as error:
        raise HubError(f"Cannot download {name}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
