"""The error for a model that cannot be served."""

from pathlib import Path


class ModelError(Exception):
    """Its message is whole: it names the file and the cause, and is shown as it is."""

    @classmethod
    def not_original(cls, path: Path) -> "ModelError":
        return cls(f"{path} differs from the server's file, as it was when the server started")
