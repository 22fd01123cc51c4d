"""What the hub caches on this machine hold."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from shardline.hub.choice import choose_model, choose_projector, model_files, parts, quant_of


def repository_folders(name: str) -> list[Path]:
    """In llama-server's own cache, which has the hub's layout, and then in the standard one."""
    return [cache / repo_folder_name(repo_id=name, repo_type="model") for cache in _caches()]


def cached_models() -> dict[str, str]:
    """Each `user/repo:QUANT` that is whole in a cache or has been converted, with its file."""
    return {name: file for name, file, _ in _cached()}


def cached_with_projector() -> set[str]:
    """Those of `cached_models` that have a projector."""
    found = list(_cached())
    held: dict[str, list[str]] = {}  # The projector may be in any snapshot.
    for name, _, files in found:
        held.setdefault(name.partition(":")[0], []).extend(files)
    return {name for name, file, _ in found if choose_projector(held[name.partition(":")[0]], file)}


def _cached() -> Iterator[tuple[str, str, list[str]]]:
    """A model's name, its file, and all the files of its snapshot. The likeliest comes last."""
    for folder in (folder for cache in _caches() for folder in cache.glob("models--*--*")):
        stem = folder.name.removeprefix("models--")
        converted = Path(constants.HF_ASSETS_CACHE, "shardline", stem)
        for snapshot in reversed(snapshots(folder)):
            paths = (path for path in snapshot.rglob("*.gguf") if path.is_file())
            files = [path.relative_to(snapshot).as_posix() for path in paths]
            files += (path.name for path in converted.glob(f"{snapshot.name}-*/*.gguf"))
            whole = [file for file in model_files(files) if {*parts(file)} <= {*files}]
            for quant in map(quant_of, whole):
                if file := choose_model(whole, quant):
                    yield f"{stem.replace('--', '/', 1)}:{quant}", file, files


def snapshots(folder: Path) -> list[Path]:
    """That of the main branch, and then the others from the newest.

    Each holds only the files that were fetched while its commit was the latest.
    """
    main = None
    with suppress(OSError):
        main = (folder / "refs/main").read_text(errors="replace").strip()
    found = [path for path in folder.glob("snapshots/*") if path.is_dir()]
    return sorted(found, key=lambda path: (path.name == main, path.stat().st_mtime), reverse=True)


def _caches() -> list[Path]:
    caches = filter(None, [os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE])
    return [Path(os.path.expanduser(cache)).absolute() for cache in caches]
