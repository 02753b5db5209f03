"""HTTP/1.1 over h11: whole requests in, JSON responses out, one at a time on a connection."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, cast

import h11
import msgspec

from streamsvc.protocol.errors import RequestError

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 * 2**20
_IDLE_SECONDS = 120


class Head(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]  # by lower-case name


class Response(NamedTuple):
    status: int
    body: Any


class Routes(Protocol):
    def admit(self, head: Head) -> bool:
        """True for a WebSocket. Raises `RequestError` to refuse a request before its body is read."""

    async def respond(self, head: Head, body: bytes) -> Response: ...


def error_response(error: RequestError) -> Response:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return Response(
        error.status,
        {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}},
    )


class HttpConnection(asyncio.Protocol):
    """`upgrade` takes over the transport, and is handed the bytes from the upgrade request on."""

    def __init__(
        self, routes: Routes, upgrade: Callable[[bytes], None], serving: set["asyncio.Task[None]"]
    ) -> None:
        self._routes, self._upgrade, self._serving = routes, upgrade, serving
        self._http = h11.Connection(h11.SERVER)
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._task = asyncio.create_task(self._serve())
        self._serving.add(self._task)
        self._task.add_done_callback(self._serving.discard)

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        self._transport.pause_reading()  # until this has been used, which bounds the buffer
        self._readable.set()

    def eof_received(self) -> bool:
        self.data_received(b"")
        return True  # a client that has closed its own half still gets its response

    def connection_lost(self, exc: Exception | None) -> None:
        self._task.cancel()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _serve(self) -> None:
        upgraded = False
        try:
            while isinstance(request := await self._next_event(), h11.Request):
                if upgraded := await self._exchange(request):
                    return
                if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                self._http.start_next_cycle()
                await self._writable.wait()
        except h11.RemoteProtocolError as error:
            if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
                self._send(
                    error_response(
                        RequestError(f"malformed HTTP: {str(error)[:200]}", status=error.error_status_hint)
                    )
                )
        except TimeoutError:
            pass
        finally:
            if not upgraded:
                self._transport.close()

    async def _exchange(self, request: h11.Request) -> bool:
        """Answer one request, or hand the connection over and return True."""
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        head = Head(request.method.decode(), request.target.decode().partition("?")[0], headers)
        try:
            if self._routes.admit(head):
                self._hand_over(request)
                return True
            response = await self._routes.respond(head, await self._body(MAX_REQUEST_BYTES))
        except RequestError as error:
            response = error_response(error)
        except (h11.RemoteProtocolError, TimeoutError):
            raise
        except Exception:
            log.exception("%r failed", head.path)
            response = error_response(RequestError("internal error", code="internal_error", status=500))
        waiting = self._http.they_are_waiting_for_100_continue
        self._send(response, head_only=head.method == "HEAD")
        # Closing on an unread body would reset the connection, and the client might never see the error.
        while not waiting and self._http.their_state is h11.SEND_BODY:
            await self._next_event()
        return False

    async def _body(self, limit: int) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > limit:
                raise RequestError(
                    f"the request is larger than {limit:,} bytes", code="request_too_large", status=413
                )
        return bytes(body)

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._readable.clear()
            self._transport.resume_reading()
            await asyncio.wait_for(self._readable.wait(), _IDLE_SECONDS)
        return event

    def _hand_over(self, request: h11.Request) -> None:
        head = h11.Connection(h11.CLIENT).send(request)
        self._transport.resume_reading()
        self._upgrade(head + self._http.trailing_data[0])

    def _send(self, response: Response, *, head_only: bool = False) -> None:
        body = msgspec.json.encode(response.body)
        headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
        head = h11.Response(
            status_code=response.status, headers=headers, reason=HTTPStatus(response.status).phrase
        )
        self._write(head, *([] if head_only else [h11.Data(body)]), h11.EndOfMessage())

    def _write(self, *events: h11.Event) -> None:
        self._transport.write(b"".join(self._http.send(event) or b"" for event in events))
