"""What the hub caches on this machine hold of a repository."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name


def repository_folders(name: str) -> list[Path]:
    """In llama-server's own cache, which has the hub's layout, and then in the standard one."""
    caches = filter(None, [os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE])
    folder = repo_folder_name(repo_id=name, repo_type="model")
    return [Path(os.path.expanduser(cache), folder).absolute() for cache in caches]


def snapshots(folder: Path) -> list[Path]:
    """That of the main branch, and then the others from the newest.

    Each holds only the files that were fetched while its commit was the latest.
    """
    main = None
    with suppress(OSError):
        main = (folder / "refs/main").read_text(errors="replace").strip()
    found = [path for path in folder.glob("snapshots/*") if path.is_dir()]
    return sorted(found, key=lambda path: (path.name == main, path.stat().st_mtime), reverse=True)
