"""Loads the certificate, and runs TLS handshakes under a limit on their number and their time.

asyncio would run them by itself if the port were given the certificate, but it has no limit on their number.
"""

import asyncio
import socket
import ssl
from contextlib import suppress

from streamsvc.protocol import limits
from streamsvc.protocol.errors import LoadError

_SHUTDOWN_SECONDS = 2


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


class TlsHandshakes:
    """At the limit, the oldest is dropped. So clients that never finish can't keep the others out."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        self._unfinished: dict[socket.socket, None] = {}  # an ordered set, oldest first
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, plain: asyncio.Transport, protocol: asyncio.Protocol) -> None:
        """Take over a new connection. If its handshake succeeds, `protocol` gets an encrypted transport."""
        # The plain transport would read the client's first bytes, so the socket is moved out of it.
        connection = plain.get_extra_info("socket").dup()
        plain.set_protocol(asyncio.Protocol())
        plain.abort()

        self._unfinished[connection] = None
        task = asyncio.create_task(self._shake_hands(connection, protocol))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if len(self._unfinished) > limits.TLS_HANDSHAKES:
            self._drop(next(iter(self._unfinished)))

    def close(self) -> None:
        for connection in list(self._unfinished):
            self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        del self._unfinished[connection]
        with suppress(OSError):  # it has just closed by itself
            connection.shutdown(socket.SHUT_RDWR)

    async def _shake_hands(self, connection: socket.socket, protocol: asyncio.Protocol) -> None:
        with suppress(OSError):  # the client has left, is too slow, or doesn't speak TLS
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=self._context,
                ssl_handshake_timeout=limits.HANDSHAKE_SECONDS,
                ssl_shutdown_timeout=_SHUTDOWN_SECONDS,
            )
        self._unfinished.pop(connection, None)
