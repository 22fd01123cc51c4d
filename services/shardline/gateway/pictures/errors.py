"""The error for a picture that cannot be taken."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardline.gateway.text.errors import RequestError


class BadPicture(Exception):
    """The message says what is wrong with the picture, and not where it stands."""


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except BadPicture as error:
        raise RequestError(field, str(error)) from error
