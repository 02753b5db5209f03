"""HTTP/1.1 over h11: whole requests in, whole or streamed responses out, one at a time on a connection."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

import h11

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport.http import Handling, Head, Response, Routes, Streamed, error_response

KEEP_ALIVE_SECONDS = 10.0  # well under the idle limits of proxies and clients
_CROWDED_SECONDS = 2.0  # for a connection over the limit to ask, and be told so
_HANDSHAKE = b"host", b"upgrade", b"connection", b"sec-websocket-"


class HttpConnection(asyncio.Protocol):
    """`upgrade` takes over the transport, and is handed the bytes from the upgrade request on."""

    def __init__(
        self,
        routes: Routes,
        upgrade: Callable[[Head, bytes], None],
        lost: Callable[[], None],
        *,
        crowded: bool,
    ) -> None:
        self._routes, self._upgrade, self._lost, self._crowded = routes, upgrade, lost, crowded
        self._sent_by = 0.0  # the deadline of the request that is being read
        self._http = h11.Connection(h11.SERVER, limits.HEADER_BYTES)
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._drop_at_eof = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._task = asyncio.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        if not self._drop_at_eof or len(self._http.trailing_data[0]) > limits.HEADER_BYTES:
            self._transport.pause_reading()  # until this has been used, which bounds the buffer
        self._readable.set()

    def eof_received(self) -> bool:
        self.data_received(b"")
        return not (self._drop_at_eof or self._transport.get_extra_info("sslcontext"))  # TLS has no halves

    def connection_lost(self, exc: Exception | None) -> None:
        self._task.cancel()
        self._lost()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _serve(self) -> None:
        upgraded = False
        try:
            while isinstance(request := await self._next_request(), h11.Request):
                if upgraded := await self._exchange(request):
                    return
                if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                self._http.start_next_cycle()
                await self._writable.wait()
        except RequestError as error:
            if self._http.our_state is h11.IDLE:
                self._routes.turned_away(head := Head("", "", {}, _new_id(), self._crowded), error)
                await self._send(error_response(error), {"connection": "close", "x-request-id": head.id})
        finally:
            if not upgraded:
                self._transport.close()

    async def _exchange(self, request: h11.Request) -> bool:
        """Answer one request, or hand the connection over and return True."""
        head, closing = self._head(request), self._crowded
        try:
            if (
                len(request.target) + sum(len(b"".join(field)) for field in request.headers)
                > limits.HEADER_BYTES
            ):
                raise _long_head()
            if (handling := self._routes.admit(head)) is Handling.WEBSOCKET:
                self._hand_over(request, head)
                return True
            body = await self._body(head)
        except RequestError as error:
            self._routes.turned_away(head, error)
            response = error_response(error)
            closing |= self._http.they_are_waiting_for_100_continue or error.status == 408
        else:
            self._drop_at_eof = handling is Handling.LONG
            self._transport.resume_reading()  # to learn at once if the client goes
            response = await self._routes.respond(head, body)
        waiting = self._http.they_are_waiting_for_100_continue
        headers = self._routes.common_headers(head) | ({"connection": "close"} if closing else {})
        await self._send(response, headers, head_only=head.method == "HEAD")
        self._drop_at_eof = False
        # Closing on an unread body would reset the connection, and the client might never see the error.
        while not waiting and self._http.their_state is h11.SEND_BODY:
            await self._next_event()
        return False

    def _head(self, request: h11.Request) -> Head:
        headers: dict[str, str] = {}
        for name, value in ((name.decode(), value.decode("latin-1")) for name, value in request.headers):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        path = unquote(request.target.decode().partition("?")[0]).rstrip("/") or "/"
        return Head(request.method.decode(), path, headers, _new_id(), self._crowded)

    async def _body(self, head: Head) -> bytes:
        _check_size(int(head.headers.get("content-length", 0)))
        if self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            _check_size(len(body))
        return bytes(body)

    async def _next_request(self) -> object:
        """None if the client sends nothing."""
        idle, sending = (
            (_CROWDED_SECONDS,) * 2 if self._crowded else (limits.IDLE_SECONDS, limits.SENDING_SECONDS)
        )
        now = asyncio.get_running_loop().time
        if self._http.trailing_data == (b"", False) and not await self._more(now() + idle):
            return None
        self._sent_by = now() + sending
        return await self._next_event()

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if not await self._more(self._sent_by):
                    problem = f"the request was not sent within {limits.SENDING_SECONDS:g} s"
                    raise RequestError(problem, code="request_timeout", status=408)
        except h11.RemoteProtocolError as error:
            malformed = RequestError(f"malformed HTTP: {str(error)[:200]}", status=error.error_status_hint)
            raise _long_head() if malformed.status == 431 else malformed from None
        return event

    async def _more(self, deadline: float) -> bool:
        self._readable.clear()
        self._transport.resume_reading()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                return await self._readable.wait()
        return False

    def _hand_over(self, request: h11.Request, head: Head) -> None:
        """With the handshake's headers alone: websockets takes no line as long as a cookie may be."""
        fields = b"".join(
            b"%b: %b\r\n" % field for field in request.headers if field[0].startswith(_HANDSHAKE)
        )
        line = b"%b %b HTTP/%b\r\n" % (request.method, request.target, request.http_version)
        self._transport.resume_reading()
        self._upgrade(head, line + fields + b"\r\n" + self._http.trailing_data[0])

    async def _send(self, response: Response, extra: dict[str, str], *, head_only: bool = False) -> None:
        status, body, headers = response.status, response.body, {**response.headers, **extra}
        if isinstance(body, bytes) and status != HTTPStatus.NO_CONTENT:
            headers["content-length"] = str(len(body))
        fields = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
        head = h11.Response(status_code=status, headers=fields, reason=HTTPStatus(status).phrase)
        if head_only:
            self._write(head, h11.EndOfMessage())
        elif isinstance(body, bytes):
            self._write(head, h11.Data(body), h11.EndOfMessage())
        else:
            self._write(head)
            await self._stream(body, response.keep_alive)
            self._write(h11.EndOfMessage())

    async def _stream(self, body: Streamed, padding: bytes) -> None:
        # Chunks are framed here, since passing each through h11 takes a quarter of a frame's time.
        silent, chunked = True, (self._http.their_http_version or b"") >= b"1.1"

        def write(data: bytes) -> bool:
            nonlocal silent
            silent = silent and not data
            if data and not self._transport.is_closing():
                self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
            return self._writable.is_set()

        async def keep_alive() -> None:
            nonlocal silent
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if silent and self._writable.is_set():
                    self._write(h11.Data(padding))
                silent = True

        padder = asyncio.create_task(keep_alive())
        try:
            async with aclosing(body(write)) as pieces:
                async for data in pieces:
                    write(data)
                    await self._writable.wait()  # meanwhile the stream's deltas merge
        finally:
            padder.cancel()

    def _write(self, *events: h11.Event) -> None:
        data = b"".join(self._http.send(event) or b"" for event in events)
        if not self._transport.is_closing():
            self._transport.write(data)


def _new_id() -> str:
    return secrets.token_hex(12)


def _long_head() -> RequestError:
    problem = f"the request's headers are larger than {limits.HEADER_BYTES:,} bytes"
    return RequestError(problem, code="request_too_large", status=431)


def _check_size(size: int) -> None:
    if size > limits.REQUEST_BYTES:
        problem = f"the request is larger than {limits.REQUEST_BYTES:,} bytes"
        raise RequestError(problem, code="request_too_large", status=413)
