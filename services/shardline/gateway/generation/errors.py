"""How a job can fail, beyond a plainly bad field."""

from shardline.gateway.text.errors import RequestError


class PromptTooLong(RequestError):
    def __init__(self, field: str, num_tokens: int, context: int) -> None:
        # Clients of llama-server match on "exceeds the available context size".
        super().__init__(
            field,
            f"the request ({num_tokens} tokens) exceeds the available context size "
            f"({context} tokens, the reply included); shorten it, or start the server with "
            "a larger -c",
        )
        self.num_tokens = num_tokens
        self.context = context


class GenerationFailed(Exception):
    """The fleet took a request and could not finish it."""
