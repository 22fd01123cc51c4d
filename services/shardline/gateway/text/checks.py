"""How slow work in a thread gives its caller the chance to stop it."""

from collections.abc import Callable

Check = Callable[[], None]  # called every few milliseconds, and raises `Interrupted` to stop


class Interrupted(BaseException):
    """Like a cancellation, it passes through the handlers for the work's own errors."""


def carry_on() -> None:
    """The check for work that nobody stops."""
