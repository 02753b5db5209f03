"""What the port offers, and to whom."""

import secrets
from collections.abc import Collection

from streamsvc.pipeline import Pipeline
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.text import decode_json
from streamsvc.server.http import Head, Response

STREAM = "/v1/stream"
_METHODS = {"/health": ("GET", "HEAD"), "/tokenize": ("POST",), STREAM: ("GET",)}


class App:
    def __init__(self, api_key: str | None = None, origins: Collection[str] = ()) -> None:
        self.pipeline: Pipeline | None = None  # None while loading, and when shutting down
        self._api_key = api_key
        self._origins = {origin.rstrip("/").lower() for origin in origins}

    def ready_pipeline(self) -> Pipeline:
        if self.pipeline is None:
            raise RequestError("the server is starting or stopping", code="not_ready", status=503)
        return self.pipeline

    def admit(self, head: Head) -> bool:
        if head.path not in _METHODS:
            raise RequestError(
                f"no such route; there are {', '.join(_METHODS)}", code="not_found", status=404
            )
        if head.method not in _METHODS[head.path]:
            raise RequestError(
                f"{head.path} takes {_METHODS[head.path][0]}", code="method_not_allowed", status=405
            )
        if head.path != "/health":
            self._check_key(head)
        self.ready_pipeline()
        if head.path != STREAM:
            return False
        if head.headers.get("upgrade", "").lower() != "websocket":
            raise RequestError(f"{STREAM} is a WebSocket", code="upgrade_required", status=426)
        self._check_origin(head)
        return True

    async def respond(self, head: Head, body: bytes) -> Response:
        pipeline = self.ready_pipeline()
        if head.path == "/health":
            return Response(200, {"status": "ok", "model": pipeline.name})
        prompt = await pipeline.prompt(decode_json(body))
        return Response(200, {"count": len(prompt.ids), "tokens": prompt.ids})

    def _check_key(self, head: Head) -> None:
        scheme, _, key = head.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if self._api_key and not secrets.compare_digest(given, self._api_key.encode()):
            raise RequestError(
                "send the API key as `Authorization: Bearer KEY`", code="invalid_api_key", status=401
            )

    def _check_origin(self, head: Head) -> None:
        """Browsers let any page open a WebSocket to any host, this machine included."""
        origin = head.headers.get("origin", "").lower()
        own = origin.partition("://")[2] == head.headers.get("host", "").lower()
        if origin and not own and self._origins.isdisjoint((origin, "*")):
            raise RequestError(
                "this origin is not allowed; see --allow-origin", code="origin_not_allowed", status=403
            )
