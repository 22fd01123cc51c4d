"""Registering routes whose bodies are msgspec types, and describing them in OpenAPI.

FastAPI would describe and validate Pydantic models itself. msgspec does both from one type too,
and is quick enough to write every token's event on the event loop.
"""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from starlette.requests import Request
from starlette.responses import Response

from shardline.gateway.dialects.base import Error
from shardline.gateway.dialects.gaps import encode

Endpoint = Callable[[Request], Awaitable[Response]]

EVENT_STREAM = "text/event-stream"
_EVENT = {
    "type": "object",
    "description": "With `stream`, each server-sent event holds one of the dialect's JSON chunks.",
    "properties": {"event": {"type": "string"}, "data": {"type": "string"}},
}
_ID = "{id}"
_ID_PARAMETER = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
}


def json_response(value: object) -> Response:
    return Response(encode(value), media_type="application/json")


class _PlainRoute(APIRoute):
    """Endpoints have no parameters for FastAPI to resolve, so they are called directly."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


class Routes:
    def __init__(self, app: FastAPI, prefix: str, has_keys: bool) -> None:
        self.open: set[str] = set()
        self.quiet: set[str] = set()
        self._paths: set[str] = set()
        self._stems: dict[str, str] = {}  # the paths that end with an id, by what precedes it
        self._app = app
        app.router.route_class = _PlainRoute
        self._prefix = prefix
        self._has_keys = has_keys
        # Each type, with the object in an operation that is to become its schema.
        self._schemas: list[tuple[Any, dict[str, Any]]] = []
        self._operations: dict[tuple[str, str], dict[str, Any]] = {}

    def add(
        self,
        paths: str,
        endpoint: Endpoint,
        summary: str,
        *,
        takes: Any = None,
        gives: Any = None,
        or_text: str | None = None,
        query: dict[str, str] | None = None,
        is_open: bool = False,
        is_quiet: bool = False,
    ) -> None:
        """Serve `paths`, which spaces separate, by POST if the route `takes` a body, or by GET.

        It `gives` JSON of a type or of one in a tuple, `or_text` of a media type.
        `query` explains its parameters. A path may end with `{id}`, which may hold slashes.
        """
        success = self._json(gives) if gives else {}
        if or_text:
            success[or_text] = {"schema": _EVENT if or_text == EVENT_STREAM else {"type": "string"}}
        operation: dict[str, Any] = {
            "parameters": [
                {"name": name, "in": "query", "description": meaning, "schema": {"type": "string"}}
                for name, meaning in (query or {}).items()
            ],
            "responses": {
                "200": {"description": "Success", "content": success},
                "default": {"description": "Failure", "content": self._json(Error)},
            },
        }
        if paths.endswith(_ID):
            operation["parameters"].append(_ID_PARAMETER)
        if takes:
            operation["requestBody"] = {"required": True, "content": self._json(takes)}
        if self._has_keys and not is_open:
            operation["security"] = [{name: []} for name in _KEY_SCHEMES]

        method = "post" if takes else "get"
        for name in paths.split():
            path = self._prefix + name
            pattern = path.replace(_ID, "{id:path}")
            identifier = name.replace(_ID, "id").strip("/").replace("/", "_") or "index"
            self._app.add_api_route(
                pattern, endpoint, methods=[method], summary=summary, operation_id=identifier
            )
            if not takes:  # Load balancers probe with HEAD.
                self._app.add_api_route(
                    pattern, endpoint, methods=["head"], include_in_schema=False
                )
            self._operations[path, method] = operation
            self._paths.add(path)
            if path.endswith(_ID):
                self._stems[path.removesuffix(_ID)] = path
            if is_open:
                self.open.add(path)
            if is_quiet:
                self.quiet.add(path)

    def route_of(self, path: str) -> str:
        """The route's name in the metrics. All unknown paths share one."""
        if path in self._paths:
            return path
        return next((each for stem, each in self._stems.items() if path.startswith(stem)), "other")

    def openapi(self) -> dict[str, Any]:
        app = self._app
        if app.openapi_schema is None:
            schemas, components = msgspec.json.schema_components(
                [kind for kind, _ in self._schemas], ref_template="#/components/schemas/{name}"
            )
            for (_, holder), schema in zip(self._schemas, schemas, strict=True):
                holder.update(schema)
            document = get_openapi(title=app.title, version=app.version, routes=app.routes)
            for (path, method), operation in self._operations.items():
                document["paths"][path][method] |= operation
            document["components"] = {"schemas": components, "securitySchemes": _KEY_SCHEMES}
            app.openapi_schema = document
        return app.openapi_schema

    def _json(self, kind: Any) -> dict[str, Any]:
        kinds = kind if isinstance(kind, tuple) else (kind,)
        schemas: list[dict[str, Any]] = [{} for _ in kinds]
        self._schemas += zip(kinds, schemas, strict=True)
        return {"application/json": {"schema": {"anyOf": schemas} if kinds[1:] else schemas[0]}}
