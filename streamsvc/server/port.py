"""One port for both protocols. Every connection starts as HTTP, and becomes a WebSocket if it asks to."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from websockets.asyncio.server import ServerConnection, serve
from websockets.typing import Subprotocol

from streamsvc.protocol.errors import LoadError
from streamsvc.protocol.frames import JSON, MSGPACK
from streamsvc.server.http import MAX_REQUEST_BYTES, HttpConnection
from streamsvc.server.routes import App
from streamsvc.server.websocket import Session

_websockets_log = logging.getLogger(f"{__name__}.websockets")
_websockets_log.setLevel(logging.WARNING)


def _select_subprotocol(_: ServerConnection, offered: Sequence[Subprotocol]) -> Subprotocol | None:
    return next((Subprotocol(name) for name in (MSGPACK, JSON) if name in offered), None)


@asynccontextmanager
async def listen(app: App, host: str, port: int) -> AsyncIterator[int]:
    """Serve `app`, and yield the port, which the system picks if `port` is 0."""
    http_tasks: set[asyncio.Task[None]] = set()

    class Connection(ServerConnection):
        def connection_made(self, transport: asyncio.BaseTransport) -> None:
            http = HttpConnection(app, partial(self._upgrade, transport), http_tasks)
            transport.set_protocol(http)
            http.connection_made(transport)

        def _upgrade(self, transport: asyncio.BaseTransport, received: bytes) -> None:
            transport.set_protocol(self)
            super().connection_made(transport)
            self.data_received(received)

    try:
        server = await serve(
            lambda socket: Session(socket, app.ready_pipeline).run(),
            host,
            port,
            create_connection=Connection,
            select_subprotocol=_select_subprotocol,
            compression=None,
            max_size=MAX_REQUEST_BYTES,
            ping_timeout=None,  # a client that is busy, or reads slowly, is not gone
            close_timeout=2,
            server_header=None,
            logger=_websockets_log,
            backlog=1024,
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LoadError(f"port {port} is already in use on {host}; choose another with --port") from None
        raise LoadError(f"can't listen on {host}, port {port}: {error.strerror}") from None
    async with server:
        try:
            yield next(iter(server.sockets)).getsockname()[1]
        finally:
            for task in http_tasks:
                task.cancel()
