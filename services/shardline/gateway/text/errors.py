"""The error for a request that its sender must change."""


class RequestError(Exception):
    """Becomes a 400. The message starts with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
