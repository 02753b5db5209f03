"""What the port offers. Each route is a thin translation over the pipeline."""

import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from streamsvc.pipeline import Pipeline
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.openai import Completion, ReasoningField
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import decode_json
from streamsvc.server import resumable, sse
from streamsvc.server.access import Access
from streamsvc.server.http import Handling, Head, Response, json_response
from streamsvc.server.playground import static_file

STREAM = "/v1/stream"


class _Route(NamedTuple):
    respond: Callable[["App", Head, bytes], Awaitable[Response]] | None  # None for the WebSocket
    handling: Handling = Handling.QUICK
    needs_key: bool = True


class App:
    def __init__(
        self,
        access: Access | None = None,
        reasoning_field: ReasoningField = "reasoning_content",
        bounds: resumable.Bounds | None = None,
    ) -> None:
        self.pipeline: Pipeline | None = None  # None while loading, and when shutting down
        self._access, self._reasoning_field = access or Access(), reasoning_field
        self._streams = resumable.Streams(bounds or resumable.Bounds())
        self._started = int(time.time())

    def ready_pipeline(self) -> Pipeline:
        if self.pipeline is None:
            raise RequestError("the server is starting or stopping", code="not_ready", status=503)
        return self.pipeline

    def admit(self, head: Head) -> Handling:
        route = _find(head)
        self._access.check_origin(head)
        if route.needs_key:
            self._access.check_key(head)
            self.ready_pipeline()
        if route.handling is Handling.WEBSOCKET and head.headers.get("upgrade", "").lower() != "websocket":
            raise RequestError(f"{STREAM} takes a WebSocket, or a POST", code="upgrade_required", status=426)
        return route.handling

    async def respond(self, head: Head, body: bytes) -> Response:
        respond = _find(head).respond
        assert respond
        return await respond(self, head, body)

    def common_headers(self, head: Head) -> dict[str, str]:
        return self._access.cors(head)

    async def _preflight(self, head: Head, body: bytes) -> Response:
        return Response(204)

    async def _playground(self, head: Head, body: bytes) -> Response:
        return static_file(_tail(head) or "index.html")

    async def _health(self, head: Head, body: bytes) -> Response:
        (pipeline := self.ready_pipeline()).check_health()
        return json_response({"status": "ok", "model": pipeline.name})

    async def _tokenize(self, head: Head, body: bytes) -> Response:
        pipeline = self.ready_pipeline()
        prompt, vocabulary = await pipeline.prompt(decode_json(body)), pipeline.codec.vocabulary
        counted: Json = {"count": len(prompt.ids), "tokens": prompt.ids}
        if prompt.request.return_token_strs:
            counted["token_strs"] = list(map(vocabulary.show, prompt.ids))
            counted["control"] = [id in vocabulary.control_ids for id in prompt.ids]
        return json_response(counted)

    async def _stream(self, head: Head, body: bytes) -> Response:
        generation = await self.ready_pipeline().accept(decode_json(body), f"req_{secrets.token_hex(12)}")
        return sse.response(partial(sse.frames, generation))

    async def _start_resumable(self, head: Head, body: bytes) -> Response:
        id = resumable.new_id()
        self._streams.start(id, await self.ready_pipeline().accept(decode_json(body), id))
        return json_response({"id": id, "url": f"/v1/streams/{id}"})

    async def _read_resumable(self, head: Head, body: bytes) -> Response:
        events = self._streams.find(_tail(head)).after(head.headers.get("last-event-id", ""))
        return sse.response(lambda _: events) if events else Response(204)  # so an EventSource won't retry

    async def _cancel_resumable(self, head: Head, body: bytes) -> Response:
        self._streams.find(_tail(head)).generation.cancel()
        return Response(204)

    async def _chat_completion(self, head: Head, body: bytes) -> Response:
        pipeline, id = self.ready_pipeline(), f"chatcmpl-{secrets.token_hex(12)}"
        generation = await pipeline.accept(decode_json(body), id)
        completion = Completion(id, pipeline.name, generation.request, self._reasoning_field)
        if generation.request.stream:
            return sse.response(partial(sse.chunks, generation, completion))
        return json_response(completion.whole(await generation.reply()))

    async def _models(self, head: Head, body: bytes) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _model(self, head: Head, body: bytes) -> Response:
        self.ready_pipeline().check_model(head.path.removeprefix("/v1/models/"))
        return json_response(self._model_card())

    def _model_card(self) -> Json:
        pipeline = self.ready_pipeline()
        card = {"id": pipeline.name, "object": "model", "created": self._started, "owned_by": "streamsvc"}
        return card | {"max_model_len": pipeline.backend.max_model_len}


_ROUTES = {
    "/": {"GET": _Route(App._playground, needs_key=False)},
    "/static/*": {"GET": _Route(App._playground, needs_key=False)},
    "/health": {"GET": _Route(App._health, needs_key=False)},
    "/tokenize": {"POST": _Route(App._tokenize)},
    STREAM: {"GET": _Route(None, Handling.WEBSOCKET), "POST": _Route(App._stream, Handling.LONG)},
    "/v1/streams": {"POST": _Route(App._start_resumable)},
    "/v1/streams/*": {
        "GET": _Route(App._read_resumable, Handling.LONG, needs_key=False),
        "DELETE": _Route(App._cancel_resumable),
    },
    "/v1/chat/completions": {"POST": _Route(App._chat_completion, Handling.LONG)},
    "/v1/models": {"GET": _Route(App._models)},
    "/v1/models/*": {"GET": _Route(App._model)},
}


def _find(head: Head) -> _Route:
    methods = _ROUTES.get(head.path) or next(
        (found for path, found in _ROUTES.items() if path.endswith("*") and head.path.startswith(path[:-1])),
        None,
    )
    if methods is None:
        raise RequestError(f"no such route; there are {', '.join(_ROUTES)}", code="not_found", status=404)
    if head.method == "OPTIONS":
        return _Route(App._preflight, needs_key=False)
    if route := methods.get("GET" if head.method == "HEAD" else head.method):
        return route
    raise RequestError(f"this route takes {' or '.join(methods)}", code="method_not_allowed", status=405)


def _tail(head: Head) -> str:
    return head.path.rpartition("/")[2]
