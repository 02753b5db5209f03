"""One HTTP/1.1 connection, over h11. It reads whole requests, and answers them one at a time."""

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
from streamsvc.server.transport.http import Handling, HttpHandler, RequestHead, Response, StreamedBody
from streamsvc.server.transport.request_memory import Reservation

KEEP_ALIVE_SECONDS = 10.0  # well under the idle limits of proxies and clients
_OVER_LIMIT_SECONDS = 2.0  # a connection over the limit has this long to send a request, and get its 503
_HANDSHAKE_HEADERS = (b"host", b"upgrade", b"connection", b"sec-websocket-")


class HttpConnection(asyncio.Protocol):
    """`on_upgrade` takes the transport over, and is given all bytes from the upgrade request on."""

    def __init__(
        self,
        handler: HttpHandler,
        *,
        on_upgrade: Callable[[RequestHead, bytes], None],
        on_lost: Callable[[], None],
        over_limit: bool,
    ) -> None:
        self._handler = handler
        self._on_upgrade = on_upgrade
        self._on_lost = on_lost
        self._over_limit = over_limit
        self._http = h11.Connection(h11.SERVER, limits.HEADER_BYTES)
        self._request_deadline = 0.0  # by when the request that is being read must have arrived
        self._upgraded = False
        self._in_long_request = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._task = asyncio.create_task(self._serve())

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        # Reading pauses until this data has been used, which bounds h11's buffer. During a long request it
        # goes on for a while, so that a client's hang-up is noticed.
        if not self._in_long_request or len(self._unparsed_bytes()) > limits.HEADER_BYTES:
            self._transport.pause_reading()
        self._readable.set()

    def eof_received(self) -> bool:
        """Returns whether to keep the connection open for the response. TLS can't be half closed."""
        self.data_received(b"")
        return not self._in_long_request and not self._transport.get_extra_info("sslcontext")

    def connection_lost(self, exc: Exception | None) -> None:
        self._task.cancel()
        self._on_lost()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # The cycle of requests and responses

    async def _serve(self) -> None:
        try:
            while isinstance(request := await self._next_request(), h11.Request):
                with Reservation(self._handler.request_memory) as memory:
                    await self._handle(request, memory)
                if self._upgraded or self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                self._http.start_next_cycle()
                await self._writable.wait()
        except RequestError as error:
            if self._http.our_state is h11.IDLE:  # the head itself could not be read
                head = RequestHead("", "", {}, _new_request_id(), self._over_limit)
                headers = {"connection": "close", "x-request-id": head.id}
                await self._send(self._handler.refuse(head, error), headers)
        finally:
            if not self._upgraded:
                self._transport.close()

    async def _handle(self, request: h11.Request, memory: Reservation) -> None:
        head = self._head_of(request)
        close_after = self._over_limit
        try:
            _check_head_size(request)
            handling = self._handler.admit(head)
            if handling is Handling.WEBSOCKET:
                self._upgrade(request, head)
                return
            body = await self._read_body(head, memory)
        except RequestError as error:
            memory.release()
            response = self._handler.refuse(head, error)
            if self._http.they_are_waiting_for_100_continue or error.status == HTTPStatus.REQUEST_TIMEOUT:
                close_after = True
        else:
            self._in_long_request = handling is Handling.LONG
            self._transport.resume_reading()  # to learn at once if the client hangs up
            response = await self._handler.respond(head, body, memory)

        body_will_come = not self._http.they_are_waiting_for_100_continue
        headers = self._handler.common_headers(head)
        if close_after:
            headers["connection"] = "close"
        await self._send(response, headers, head_only=head.method == "HEAD")
        self._in_long_request = False
        # Closing on an unread body would reset the connection, and the client might never see the error.
        while body_will_come and self._http.their_state is h11.SEND_BODY:
            await self._next_event()

    def _upgrade(self, request: h11.Request, head: RequestHead) -> None:
        """Only the handshake's headers are passed on: websockets would refuse a line as long as a cookie."""
        lines = [b"%b %b HTTP/%b" % (request.method, request.target, request.http_version)]
        for name, value in request.headers:
            if name.startswith(_HANDSHAKE_HEADERS):
                lines.append(b"%b: %b" % (name, value))
        self._upgraded = True
        self._transport.resume_reading()
        self._on_upgrade(head, b"\r\n".join(lines) + b"\r\n\r\n" + self._unparsed_bytes())

    # Reading

    def _head_of(self, request: h11.Request) -> RequestHead:
        headers: dict[str, str] = {}
        for raw_name, raw_value in request.headers:
            name = raw_name.decode()
            value = raw_value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        path = unquote(request.target.decode().partition("?")[0]).rstrip("/") or "/"
        return RequestHead(request.method.decode(), path, headers, _new_request_id(), self._over_limit)

    async def _read_body(self, head: RequestHead, memory: Reservation) -> bytes:
        _check_body_size(int(head.headers.get("content-length", 0)))
        if self._http.they_are_waiting_for_100_continue:
            self._write(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            _check_body_size(len(body))
            memory.resize(len(body))
        return bytes(body)

    async def _next_request(self) -> object:
        """h11's next event, or None if the client stays silent for too long."""
        idle_seconds = _OVER_LIMIT_SECONDS if self._over_limit else limits.IDLE_SECONDS
        sending_seconds = _OVER_LIMIT_SECONDS if self._over_limit else limits.SENDING_SECONDS
        loop = asyncio.get_running_loop()
        unparsed, closed = self._http.trailing_data
        if not unparsed and not closed and not await self._wait_for_data(loop.time() + idle_seconds):
            return None
        self._request_deadline = loop.time() + sending_seconds
        return await self._next_event()

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if not await self._wait_for_data(self._request_deadline):
                    problem = f"the request was not sent within {limits.SENDING_SECONDS:g} s"
                    raise RequestError(problem, code="request_timeout", status=408)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
                raise _head_too_large() from None
            raise RequestError(
                f"malformed HTTP: {str(error)[:200]}", status=error.error_status_hint
            ) from None
        return event

    async def _wait_for_data(self, deadline: float) -> bool:
        """Returns False if the deadline passes first."""
        self._readable.clear()
        self._transport.resume_reading()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                return await self._readable.wait()
        return False

    def _unparsed_bytes(self) -> bytes:
        return self._http.trailing_data[0]

    # Writing

    async def _send(
        self, response: Response, more_headers: dict[str, str], *, head_only: bool = False
    ) -> None:
        body = response.body
        headers = {**response.headers, **more_headers}
        if isinstance(body, bytes) and response.status != HTTPStatus.NO_CONTENT:
            headers["content-length"] = str(len(body))
        head = h11.Response(
            status_code=response.status,
            headers=[(name.encode(), value.encode("latin-1")) for name, value in headers.items()],
            reason=HTTPStatus(response.status).phrase,
        )
        if head_only:
            self._write(head, h11.EndOfMessage())
        elif isinstance(body, bytes):
            self._write(head, h11.Data(body), h11.EndOfMessage())
        else:
            self._write(head)
            await self._stream(body, response.keep_alive)
            self._write(h11.EndOfMessage())

    async def _stream(self, body: StreamedBody, keep_alive: bytes) -> None:
        chunked = (self._http.their_http_version or b"") >= b"1.1"
        wrote_lately = False

        def write_now(data: bytes) -> bool:
            nonlocal wrote_lately
            if data and not self._transport.is_closing():
                wrote_lately = True
                # Chunks are framed here, since passing each through h11 takes a quarter of a token's time.
                self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)
            return self._writable.is_set()

        async def send_keep_alives() -> None:
            nonlocal wrote_lately
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if not wrote_lately and self._writable.is_set():
                    self._write(h11.Data(keep_alive))
                wrote_lately = False

        keep_alive_task = asyncio.create_task(send_keep_alives())
        try:
            async with aclosing(body(write_now)) as pieces:
                async for data in pieces:
                    write_now(data)
                    await self._writable.wait()  # meanwhile, the request's unread deltas merge
        finally:
            keep_alive_task.cancel()

    def _write(self, *events: h11.Event) -> None:
        data = b"".join(self._http.send(event) or b"" for event in events)
        if not self._transport.is_closing():
            self._transport.write(data)


def _new_request_id() -> str:
    return secrets.token_hex(12)


def _check_head_size(request: h11.Request) -> None:
    """h11 applies its limit only to a head that arrives in several pieces."""
    size = len(request.target) + sum(len(name) + len(value) for name, value in request.headers)
    if size > limits.HEADER_BYTES:
        raise _head_too_large()


def _head_too_large() -> RequestError:
    problem = f"the request's headers are larger than {limits.HEADER_BYTES:,} bytes"
    return RequestError(problem, code="request_too_large", status=431)


def _check_body_size(size: int) -> None:
    if size > limits.REQUEST_BYTES:
        problem = f"the request is larger than {limits.REQUEST_BYTES:,} bytes"
        raise RequestError(problem, code="request_too_large", status=413)
