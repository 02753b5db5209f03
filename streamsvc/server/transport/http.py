"""What routes see of HTTP: a head, a response, and how a request is to be handled."""

from collections.abc import AsyncGenerator, Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import msgspec

from streamsvc.protocol.errors import RequestError
from streamsvc.server.apis.chat_completions import error_body

Write = Callable[[bytes], bool]  # says whether there is room for more
Streamed = Callable[[Write], AsyncGenerator[bytes, None]]  # it may yield its bytes, or write them itself


class Head(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # by lower-case name
    id: str  # ours, for the log
    crowded: bool  # its connection is over the limit


class Response(NamedTuple):
    status: int
    body: bytes | Streamed = b""
    headers: Mapping[str, str] = {}
    keep_alive: bytes = b""  # what a streamed body may be padded with while it is silent


class Handling(Enum):
    QUICK = auto()  # answered even if the client has closed its half of the connection
    LONG = auto()  # dropped then: until a write fails, that is the only sign of a client that has gone
    WEBSOCKET = auto()


class Routes(Protocol):
    def admit(self, head: Head) -> Handling:
        """Raises `RequestError` to refuse a request before its body is read."""

    async def respond(self, head: Head, body: bytes) -> Response: ...

    def turned_away(self, head: Head, error: RequestError) -> None:
        """A request did not get as far as `respond`."""

    def common_headers(self, head: Head) -> dict[str, str]:
        """For any response to this request, an error too."""


def json_response(value: Any, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(value), {"content-type": "application/json"})


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    later = {"retry-after": "1"} if error.status in (429, 503) else {}
    return response._replace(headers={**response.headers, **later})
