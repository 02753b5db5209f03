"""One port for both protocols. Every connection starts as HTTP, and becomes a WebSocket if it asks to."""

import asyncio
import errno
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

from websockets.asyncio.server import ServerConnection, serve
from websockets.typing import Subprotocol

from streamsvc.protocol import limits
from streamsvc.protocol.errors import LoadError
from streamsvc.protocol.frames import JSON, MSGPACK
from streamsvc.server.app import App
from streamsvc.server.transport.http import Head
from streamsvc.server.transport.http_connection import HttpConnection

_CLOSE_SECONDS = 2
_UNSENT_BYTES = 2**16

_websockets_log = logging.getLogger(f"{__name__}.websockets")
_websockets_log.setLevel(logging.WARNING)


def _select_subprotocol(_: ServerConnection, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    return next((Subprotocol(name) for name in (MSGPACK, JSON) if name in offered), None)


def tls_context(certificate: str | None, key: str | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise LoadError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # never ask for one on the terminal
    except OSError as error:
        raise LoadError(f"can't use --tls-cert and --tls-key, which are plain PEM files: {error}") from None
    return context


def _bound_stalls(listener: Any) -> None:
    """Connections inherit these. A stalled one holds little of the kernel's memory, and not for ever."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.STALLED_SECONDS * 1000)


@asynccontextmanager
async def listen(app: App, host: str, port: int, tls: ssl.SSLContext | None = None) -> AsyncIterator[int]:
    """Serve `app`, and yield the port, which the system picks if `port` is 0."""
    plain: set[asyncio.BaseTransport] = set()  # those that have not become WebSockets

    class Connection(ServerConnection):
        head: Head

        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            app.connections += 1
            plain.add(transport)
            upgrade, lost = partial(self._upgrade, transport), partial(self._lost, transport)
            http = HttpConnection(app, upgrade, lost, crowded=app.connections > app.max_connections)
            transport.set_protocol(http)
            http.connection_made(transport)

        def connection_lost(self, exc: Exception | None) -> None:
            self._lost(self.transport)
            super().connection_lost(exc)

        def _upgrade(self, transport: asyncio.BaseTransport, head: Head, received: bytes) -> None:
            self.head = head
            plain.remove(transport)
            transport.set_protocol(self)
            super().connection_made(transport)
            self.data_received(received)

        def _lost(self, transport: asyncio.BaseTransport) -> None:
            app.connections -= 1
            plain.discard(transport)

    try:
        server = await serve(
            lambda connection: app.converse(cast(Connection, connection).head, connection),
            host,
            port,
            ssl=tls,
            create_connection=Connection,
            select_subprotocol=_select_subprotocol,
            compression=None,
            max_size=limits.REQUEST_BYTES,
            max_queue=2,
            ping_timeout=None,  # a client that is busy, or reads slowly, is not gone
            close_timeout=_CLOSE_SECONDS,
            server_header=None,
            logger=_websockets_log,
            backlog=1024,
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LoadError(f"port {port} is already in use on {host}; choose another with --port") from None
        raise LoadError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    try:
        for listener in server.sockets:
            _bound_stalls(listener)
        addresses = [listener.getsockname() for listener in server.sockets]
        app.access.bound_to([address[0] for address in addresses])
        yield addresses[0][1]
    finally:
        server.close()  # WebSockets get the code 1001
        for transport in list(plain):
            transport.close()
        with suppress(TimeoutError):  # a stalled reader never takes its last bytes
            await asyncio.wait_for(server.wait_closed(), _CLOSE_SECONDS)
