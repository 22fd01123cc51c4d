"""How a job can fail, beyond a plainly bad field."""

from shardline.gateway.text.errors import RequestError


class PromptTooLong(RequestError):
    def __init__(
        self, field: str, num_tokens: int, context: int, words: str = "", item: str = "it"
    ) -> None:
        """`words` are those that an API's own clients look for. `item` names one of several."""
        # Clients of llama-server match on "exceeds the available context size".
        super().__init__(
            field,
            f"the request ({num_tokens} tokens) exceeds the available context size "
            f"({context} tokens, the reply included); shorten {item}, or start the server with "
            f"a larger -c{words and f' ({words})'}",
        )
        self.num_tokens = num_tokens
        self.context = context
        self.item = item


class InputTooLong(PromptTooLong):
    """For an encoder, whose limit no flag lifts."""

    def __init__(self, field: str, num_tokens: int, context: int, what: str, item: str) -> None:
        RequestError.__init__(
            self,
            field,
            f"{what} ({num_tokens} tokens) exceeds the available context size ({context} tokens); "
            f"shorten {item}, or split it into several",
        )
        self.num_tokens, self.context, self.item = num_tokens, context, item


class NotSupported(Exception):
    """The model cannot do what a route is for."""


class GenerationFailed(Exception):
    """The fleet took a request and could not finish it."""
