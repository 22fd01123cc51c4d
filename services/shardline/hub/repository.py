"""One model repository, as the hub lists it or as one snapshot in a cache holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2
import huggingface_hub as hub
import socksio
from huggingface_hub import errors

from shardline.hub.cache import repository_folders, snapshots
from shardline.hub.download import download
from shardline.hub.errors import HubError, Unreachable

LISTING_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Repository:
    name: str
    files: tuple[str, ...]
    folder: Path  # in a cache
    commit: str | None
    offline: bool = False
    token: str | None = None

    @classmethod
    def on_hub(cls, name: str, token: str | None) -> "Repository":
        with _explained(name):
            info = hub.HfApi().model_info(name, token=token, timeout=LISTING_TIMEOUT_SECONDS)
        files = tuple(file.rfilename for file in info.siblings or ())
        return cls(name, files, repository_folders(name)[0], info.sha, token=token)

    @classmethod
    def cached(cls, name: str) -> list["Repository"]:
        """Every snapshot, the likeliest first."""
        with _explained(name):
            return [
                cls(name, _files(snapshot), folder, snapshot.name, offline=True)
                for folder in repository_folders(name)
                for snapshot in snapshots(folder)
            ]

    def __str__(self) -> str:
        return f"the cached copy of {self.name}" if self.offline else self.name

    def beside(self, file: str) -> "Repository":
        """The same, in whichever cache already has some version of this file."""
        holder = None if self.offline else self._holder(file)
        return replace(self, folder=holder) if holder else self

    def fetch(self, file: str) -> Path:
        """The file's path in the cache, beside the repository's other files."""
        if file not in self.files:
            raise HubError(f"There is no {file} in {self}.")
        path = self.folder / f"snapshots/{self.commit}" / file
        with _explained(self.name):
            if self.offline or path.is_file():
                return path
            return download(self.name, file, self.folder, self.token, not self._holder(file))

    def _holder(self, file: str) -> Path | None:
        return next((each.folder for each in self.cached(self.name) if file in each.files), None)


def _files(snapshot: Path) -> tuple[str, ...]:
    paths = (path.relative_to(snapshot) for path in snapshot.rglob("*") if path.is_file())
    return tuple(sorted(path.as_posix() for path in paths))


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
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError) as error:
        raise Unreachable(f"the hub does not answer: {_first_line(error)}") from None
    except (ValueError, httpx2.InvalidURL, socksio.SOCKSError) as error:
        cause = f"the hub cannot be reached (check any proxy variables): {_first_line(error)}"
        raise Unreachable(cause) from None
    except OSError as error:
        raise HubError(f"Cannot download {name}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
