"""A process that Ray runs for us, behind awaitable calls and errors of our own."""

import asyncio
from typing import Any


class ActorError(Exception):
    """The process is gone, or its method raised. The message is one line on the cause."""


class Actor:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    async def call(self, method: str, *arguments: object) -> Any:
        from ray import exceptions

        try:
            return await getattr(self._handle, method).remote(*arguments)
        except exceptions.RayTaskError as error:
            raise ActorError(f"{type(error.cause).__name__}: {error.cause}") from error
        except exceptions.RayError as error:
            raise ActorError("its process died") from error

    async def kill(self) -> None:
        """Also ends a frozen process, a moment later."""
        import ray

        await asyncio.to_thread(ray.kill, self._handle)
