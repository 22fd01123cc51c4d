"""The error for a request that its sender must change."""

_MAX_CHARACTERS = 1000  # A problem may quote the request.


class RequestError(Exception):
    """Becomes a 400. The message starts with the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        self.field = field
        self.problem = problem[:_MAX_CHARACTERS]
        super().__init__(f"{field}: {self.problem}")
