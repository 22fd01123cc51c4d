"""The error of this package."""


class BenchError(Exception):
    """The server did not do what a measurement needs. The message is meant for the user."""
