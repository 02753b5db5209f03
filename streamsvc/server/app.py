"""The server's state, and the door that every request comes through."""

import time

from websockets.asyncio.server import ServerConnection

from streamsvc.pipeline.core import Pipeline
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.server import routes
from streamsvc.server.access import Access
from streamsvc.server.apis.chat_completions import ReasoningField
from streamsvc.server.apis.frames import resumable
from streamsvc.server.monitor import Monitor, Trace
from streamsvc.server.transport.http import Handling, Head, Response, error_response
from streamsvc.server.turn_store import Turns


class App:
    def __init__(
        self,
        access: Access | None = None,
        reasoning_field: ReasoningField = "reasoning_content",
        bounds: resumable.Bounds | None = None,
        max_connections: int = limits.CONNECTIONS,
    ) -> None:
        self.pipeline: Pipeline | None = None  # None while loading
        self.access, self.reasoning_field = access or Access(), reasoning_field
        self.connections, self.max_connections = 0, max_connections
        self.streams = resumable.Streams(bounds or resumable.Bounds())
        self.turn_holders: set[Turns] = set()
        self.turns = Turns(self.turn_holders, limits.TURN_BYTES, limits.TURN_SECONDS)  # of POSTs
        self.monitor = Monitor(lambda: self.pipeline, lambda: self.connections)
        self.started = int(time.time())

    def ready_pipeline(self) -> Pipeline:
        if self.pipeline is None:
            raise RequestError("the server is starting", code="not_ready", status=503)
        return self.pipeline

    def admit(self, head: Head) -> Handling:
        self.access.check_host(head)
        route = routes.find(head)
        self.access.check_origin(head)
        if route.needs_key:
            self.access.check_key(head)
        if head.crowded and not route.probe:
            problem = f"the server has {self.max_connections:,} connections open (--max-connections)"
            raise RequestError(problem, code="too_many_connections", status=503)
        if route.handling is Handling.WEBSOCKET:
            if head.headers.get("upgrade", "").lower() != "websocket":
                raise RequestError(
                    "this route takes a WebSocket, or a POST", code="upgrade_required", status=426
                )
            self.ready_pipeline().check_health()
        return route.handling

    def turned_away(self, head: Head, error: RequestError) -> None:
        self.trace(head).failed(error.code)

    async def respond(self, head: Head, body: bytes) -> Response:
        route, trace = routes.find(head), self.trace(head)
        assert route.respond
        try:
            return await route.respond(routes.Call(self, head, body, trace))
        except RequestError as error:
            return error_response(error if route.probe else trace.refusal(error))
        except Exception as bug:
            return error_response(trace.refusal(bug))

    async def converse(self, head: Head, connection: ServerConnection) -> None:
        session = routes.find(head).session
        assert session
        await session(self, head, connection).run()

    def common_headers(self, head: Head) -> dict[str, str]:
        return {"x-request-id": head.id} | self.access.cors(head)

    def trace(self, head: Head, part: str = "") -> Trace:
        """`part` tells the requests of one WebSocket apart."""
        return Trace(self.monitor, head.id + (part and f"/{part}"), routes.name_of(head))
