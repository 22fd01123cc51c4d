"""Downloads a file into a hub cache, going on from where an earlier process was stopped.

The hub's library resumes only within one process, and names each attempt's part anew. So this
module keeps the part and has the library's own transfers fill it, under the library's own lock.
"""

import errno
import hashlib
import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.file_download import HfFileMetadata, http_get, xet_get
from huggingface_hub.utils import _fixes, _headers, _runtime

from shardline.hub.progress import progress_class

log = logging.getLogger(__name__)

_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of a large file


def download(name: str, file: str, folder: Path, token: str | None, patient: bool) -> Path:
    """`folder` is the repository's. Only a `patient` call waits for a hub that is busy."""
    url = hub.hf_hub_url(name, file)
    facts = hub.get_hf_file_metadata(url, token=token, retry_on_errors=patient)
    present = (folder / f"snapshots/{facts.commit_hash}" / file).exists()
    if _SHA256.fullmatch(facts.etag or "") and not present:
        blob = folder / f"blobs/{facts.etag}"
        if not blob.exists():
            with _fixes.WeakFileLock(_lock(blob)):
                if not blob.exists():  # another server may have fetched it meanwhile
                    _fetch_blob(blob, url, file, facts, _headers.build_hf_headers(token=token))
    path = hub.hf_hub_download(
        name, file, cache_dir=folder.parent, token=token, tqdm_class=progress_class()
    )
    return Path(path)


def remove_orphans(folder: Path) -> None:
    """Delete the parts of this repository that no process is working on."""
    for part in folder.glob("blobs/*.incomplete"):
        with suppress(OSError), _fixes.WeakFileLock(_lock(part), timeout=0.01):
            part.unlink()
            log.info("Removed %s, which a stopped download had left", part)


def _fetch_blob(
    blob: Path, url: str, file: str, facts: HfFileMetadata, headers: dict[str, str]
) -> None:
    part = _adopt_part(blob, facts.size or 0)
    remove_orphans(blob.parents[1])
    held = part.stat().st_size
    missing, free = (facts.size or 0) - held, shutil.disk_usage(part).free
    if missing > free:
        room = f"{file} needs {missing >> 20:,} MiB more, and {free >> 20:,} are free"
        raise OSError(errno.ENOSPC, f"{room} in {blob.parents[2]}")

    def stream() -> None:
        with part.open("ab") as output:
            http_get(
                url,
                output,
                resume_size=output.tell(),
                headers=headers,
                expected_size=facts.size,
                displayed_filename=file,
                tqdm_class=progress_class(),
            )

    if held:
        log.info("Resuming %s after %d MiB", file, held >> 20)
        stream()
        with part.open("rb") as whole:
            sound = hashlib.file_digest(whole, "sha256").hexdigest() == blob.name
        if not sound:
            log.warning("The stopped download of %s was damaged, so it starts again", file)
            os.truncate(part, 0)
            stream()
    elif facts.xet_file_data and _runtime.is_xet_available():  # faster, but only from the start
        xet_get(
            incomplete_path=part,
            xet_file_data=facts.xet_file_data,
            headers=headers,
            expected_size=facts.size,
            displayed_filename=file,
            tqdm_class=progress_class(),
        )
    else:
        stream()
    with part.open("rb") as whole:
        os.fsync(whole.fileno())
    part.replace(blob)


def _adopt_part(blob: Path, size: int) -> Path:
    """The longest start of this blob that anyone has left, or an empty one. It alone stays."""
    part = blob.with_suffix(".incomplete")
    blob.parent.mkdir(parents=True, exist_ok=True)
    left = {path: path.stat().st_size for path in blob.parent.glob(f"{blob.name}*.incomplete")}
    best = max((path for path in left if left[path] <= size), key=left.__getitem__, default=None)
    for path in left.keys() - {best}:
        path.unlink()
    if best:
        best.replace(part)
    part.open("ab").close()
    return part


def _lock(blob: Path) -> Path:
    """Of a blob, or of a part of it."""
    folder = blob.parents[1]
    locks = folder.parent / ".locks" / folder.name
    locks.mkdir(parents=True, exist_ok=True)
    return locks / f"{blob.name.partition('.')[0]}.lock"
