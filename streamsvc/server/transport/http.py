"""What the transport and the rest of the server exchange: request heads, responses, and a handler."""

from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import msgspec

from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport.request_memory import RequestMemory, Reservation

# Writes to the client without waiting, and returns whether its socket has room for more.
WriteNow = Callable[[bytes], bool]

# A body that is sent piece by piece. It may yield a piece, or pass it to the `WriteNow` that it is given.
StreamedBody = Callable[[WriteNow], AsyncGenerator[bytes, None]]


class RequestHead(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # by lower-case name
    id: str  # chosen by us, for the log and `x-request-id`
    over_connection_limit: bool


class Response(NamedTuple):
    status: int
    body: bytes | StreamedBody = b""
    headers: Mapping[str, str] = {}
    keep_alive: bytes = b""  # is sent now and then while a streamed body is silent


class Handling(Enum):
    """What the transport does with a request that has been admitted."""

    QUICK = auto()  # is answered even if the client has closed its sending half of the connection
    LONG = auto()  # is cancelled in that case: until a write fails, there is no other sign that a client left
    WEBSOCKET = auto()


@dataclass
class ConnectionCount:
    limit: int
    open: int = 0


class HttpHandler(Protocol):
    request_memory: RequestMemory

    def admit(self, head: RequestHead) -> Handling:
        """Raises `RequestError` to refuse a request before its body is read."""

    def refuse(self, head: RequestHead, error: RequestError) -> Response:
        """The response to a request that was not admitted, or could not be read."""

    async def respond(self, head: RequestHead, body: bytes, memory: Reservation) -> Response:
        """`memory` covers the body, and is released once the response has been sent."""

    def common_headers(self, head: RequestHead) -> dict[str, str]:
        """Headers for any response to this request, an error too."""


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return Response(status, msgspec.json.encode(value), {"content-type": "application/json", **headers})
