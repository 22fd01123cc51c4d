"""The bytes of a picture that a request holds, or that it names on this machine."""

import binascii
import os
import re
from pathlib import Path
from urllib.parse import unquote

from shardline.gateway.pictures.errors import BadPicture
from shardline.gateway.pictures.settings import PictureSettings

MAX_URL_CHARACTERS = 16384
ALLOW_HOST = "send a data: URL, or allow the host with --media-hosts"
_SCHEME = re.compile(r"\s{0,64}([a-z][a-z0-9+.-]{0,30}):", re.IGNORECASE | re.ASCII)
_ESCAPES = {form % byte: b"%c" % byte for byte in b"+/=\r\n " for form in (b"%%%02X", b"%%%02x")}
_STANDARD_DIGITS = bytes.maketrans(b"-_", b"+/")


def scheme_of(url: str) -> str:
    """Bare base64 has none."""
    return found[1].lower() if (found := _SCHEME.match(url)) else ""


def is_remote(url: str, settings: PictureSettings) -> bool:
    """Whether it may be one to download. All others are for `read_local`."""
    return bool(settings.media_hosts) and scheme_of(url) in ("http", "https")


def checked_url(url: str) -> str:
    if len(url) > MAX_URL_CHARACTERS:
        raise BadPicture(f"the URL passes the limit of {MAX_URL_CHARACTERS} characters")
    return url.strip()


def check_bytes(count: int, settings: PictureSettings) -> None:
    if count > (most := settings.image_max_bytes):
        raise BadPicture(f"the picture passes the limit of {most} bytes (--image-max-bytes)")


def read_local(url: str, settings: PictureSettings) -> bytes:
    match scheme_of(url):
        case "":
            data = _from_base64(url)
        case "data":  # Its media type is often wrong, and the file's own start decides.
            header, _, payload = url.partition(",")
            if "base64" not in header[-16:].lower():
                raise BadPicture("a data: URL must be of the form data:image/png;base64,...")
            data = _from_base64(payload)
        case "file":
            name = unquote(checked_url(url)[len("file:") :].removeprefix("//"))
            data = _from_folder(name, settings)
        case "http" | "https":
            raise BadPicture(f"this server fetches no pictures; {ALLOW_HOST}")
        case scheme:
            raise BadPicture(f"a {scheme}: URL cannot be read; send the picture as a data: URL")
    check_bytes(len(data), settings)
    return data


def _from_base64(text: str) -> bytes:
    """Also in lines, with the digits or the escapes of URLs, and without padding."""
    digits = text.encode()
    for escape, digit in _ESCAPES.items() if b"%" in digits else ():
        digits = digits.replace(escape, digit)  # urllib would take 100 bytes for each
    try:
        return binascii.a2b_base64(digits.translate(_STANDARD_DIGITS) + b"==")
    except binascii.Error as error:
        raise BadPicture("the picture is neither a URL nor whole base64") from error


def _from_folder(name: str, settings: PictureSettings) -> bytes:
    if settings.media_path is None:
        raise BadPicture(
            "this server reads no files; send a data: URL, or start it with --media-path"
        )
    try:
        folder = os.path.realpath(settings.media_path)
        path = Path(os.path.realpath(os.path.join(folder, name)))
        # A loop of links ends the resolving early, and leaves later links in the path.
        if not path.is_relative_to(folder) or str(path) != os.path.realpath(path):
            raise BadPicture(f"{name[:200]!r} is outside the folder of --media-path")
        if not path.is_file():
            raise BadPicture(f"the folder of --media-path has no file {name[:200]!r}")
        check_bytes(size := path.stat().st_size, settings)
        with path.open("rb") as file:
            return file.read(size)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a file's name"
        raise BadPicture(f"cannot read {name[:200]!r} in --media-path: {cause}") from error
