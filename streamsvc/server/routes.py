"""What the port offers. Each route is a thin translation over the pipeline."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import decode_json
from streamsvc.server.apis.chat_completions import Completion
from streamsvc.server.apis.frames import resumable
from streamsvc.server.apis.frames.websocket import FrameSession
from streamsvc.server.apis.responses.translation import Exchange
from streamsvc.server.apis.responses.websocket import LaneSession
from streamsvc.server.monitor import Trace
from streamsvc.server.playground import static_file
from streamsvc.server.transport import sse
from streamsvc.server.transport.http import Handling, Head, Response, json_response
from streamsvc.server.transport.websocket import Session
from streamsvc.server.turn_store import accept_chained

if TYPE_CHECKING:
    from streamsvc.server.app import App

STREAM = "/v1/stream"


class Call(NamedTuple):
    app: "App"
    head: Head
    body: bytes
    trace: Trace

    @property
    def tail(self) -> str:
        return self.head.path.rpartition("/")[2]

    async def accept_for_frames(self, id: str) -> Generation:
        """Others' turns are held in the same place, so `id` must be beyond guessing."""
        return await accept_chained(
            self.app.ready_pipeline(), self.app.turns, decode_json(self.body), id, self.trace
        )


class Route(NamedTuple):
    respond: Callable[[Call], Awaitable[Response]] | None = None
    handling: Handling = Handling.QUICK
    session: type[Session] | None = None  # in place of `respond`, for a WebSocket
    needs_key: bool = True
    probe: bool = False  # it is answered however full the server is, and not logged


async def _preflight(call: Call) -> Response:
    return Response(204)


async def _playground(call: Call) -> Response:
    return static_file(call.tail or "index.html")


async def _health(call: Call) -> Response:
    (pipeline := call.app.ready_pipeline()).check_health()
    return json_response({"status": "ok", "model": pipeline.name})


async def _metrics(call: Call) -> Response:
    return Response(200, call.app.monitor.exposition(), {"content-type": CONTENT_TYPE_LATEST})


async def _tokenize(call: Call) -> Response:
    pipeline = call.app.ready_pipeline()
    prompt, vocabulary = await pipeline.prompt(decode_json(call.body)), pipeline.codec.vocabulary
    counted: Json = {"count": len(prompt.ids), "tokens": prompt.ids}
    if prompt.request.return_token_strs:
        counted["token_strs"] = await pipeline.in_turn(list, map(vocabulary.show, prompt.ids))
        counted["control"] = [id in vocabulary.control_ids for id in prompt.ids]
    return json_response(counted)


async def _stream(call: Call) -> Response:
    return sse.response(partial(sse.frames, await call.accept_for_frames(f"req_{secrets.token_urlsafe(16)}")))


async def _start_resumable(call: Call) -> Response:
    id = resumable.new_id()
    call.app.streams.start(id, await call.accept_for_frames(id))
    return json_response({"id": id, "url": f"/v1/streams/{id}"})


async def _read_resumable(call: Call) -> Response:
    events = call.app.streams.find(call.tail).after(call.head.headers.get("last-event-id", ""))
    return sse.response(lambda _: events) if events else Response(204)  # so an EventSource won't retry


async def _cancel_resumable(call: Call) -> Response:
    call.app.streams.find(call.tail).generation.cancel()
    return Response(204)


async def _chat_completion(call: Call) -> Response:
    pipeline = call.app.ready_pipeline()
    generation = await pipeline.accept(decode_json(call.body), f"chatcmpl-{call.head.id}", call.trace)
    completion = Completion(generation.id, pipeline.name, generation.request, call.app.reasoning_field)
    if generation.request.stream:
        return sse.response(partial(sse.chunks, generation, completion))
    return json_response(completion.whole(await generation.reply()))


async def _response(call: Call) -> Response:
    turns = call.app.turns
    exchange = await Exchange.accept(call.app.ready_pipeline(), turns, decode_json(call.body), call.trace)
    if exchange.store:
        exchange.on_end = partial(turns.keep, exchange.generation.id)
    if exchange.generation.request.stream:
        return sse.response(partial(sse.response_events, exchange))
    return json_response(await exchange.whole())


async def _models(call: Call) -> Response:
    return json_response({"object": "list", "data": [_model_card(call.app)]})


async def _model(call: Call) -> Response:
    call.app.ready_pipeline().check_model(call.head.path.removeprefix("/v1/models/"))
    return json_response(_model_card(call.app))


def _model_card(app: "App") -> Json:
    pipeline = app.ready_pipeline()
    card = {"id": pipeline.name, "object": "model", "created": app.started, "owned_by": "streamsvc"}
    return card | {"max_model_len": pipeline.backend.max_model_len}


_ROUTES = {
    "/": {"GET": Route(_playground, needs_key=False)},
    "/static/*": {"GET": Route(_playground, needs_key=False)},
    "/health": {"GET": Route(_health, needs_key=False, probe=True)},
    "/metrics": {"GET": Route(_metrics, probe=True)},
    "/tokenize": {"POST": Route(_tokenize)},
    STREAM: {"GET": Route(None, Handling.WEBSOCKET, FrameSession), "POST": Route(_stream, Handling.LONG)},
    "/v1/streams": {"POST": Route(_start_resumable)},
    "/v1/streams/*": {
        "GET": Route(_read_resumable, Handling.LONG, needs_key=False),
        "DELETE": Route(_cancel_resumable),
    },
    "/v1/chat/completions": {"POST": Route(_chat_completion, Handling.LONG)},
    "/v1/responses": {
        "GET": Route(None, Handling.WEBSOCKET, LaneSession),
        "POST": Route(_response, Handling.LONG),
    },
    "/v1/models": {"GET": Route(_models)},
    "/v1/models/*": {"GET": Route(_model)},
}


def name_of(head: Head) -> str:
    """The route's own name, or nothing: a path may hold a secret."""
    matching = (name for name in _ROUTES if name.endswith("*") and head.path.startswith(name[:-1]))
    return head.path if head.path in _ROUTES else next(matching, "")


def find(head: Head) -> Route:
    if (methods := _ROUTES.get(name_of(head))) is None:
        raise RequestError(f"no such route; there are {', '.join(_ROUTES)}", code="not_found", status=404)
    if head.method == "OPTIONS":
        return Route(_preflight, needs_key=False)
    if route := methods.get("GET" if head.method == "HEAD" else head.method):
        return route
    raise RequestError(f"this route takes {' or '.join(methods)}", code="method_not_allowed", status=405)
