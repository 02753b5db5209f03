"""A WebSocket that carries JSON or MessagePack objects, and the tasks of the requests that are on it."""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import MSGPACK
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import decode_json

# The first byte of an unfragmented message: the FIN bit and the opcode.
_TEXT_MESSAGE = 0x81
_BINARY_MESSAGE = 0x82


class WebSocket:
    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection
        self._uses_msgpack = connection.subprotocol == MSGPACK
        self._encoder = msgspec.msgpack.Encoder() if self._uses_msgpack else msgspec.json.Encoder()
        self._first_byte = _BINARY_MESSAGE if self._uses_msgpack else _TEXT_MESSAGE
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, handle: Callable[[str | bytes], Awaitable[None]]) -> None:
        """Pass each message to `handle`. When the connection ends, cancel its tasks, and so their jobs."""
        try:
            with suppress(ConnectionClosed):
                async for message in self._connection:
                    await handle(message)
        finally:
            for task in self._tasks:
                task.cancel()

    @property
    def task_count(self) -> int:
        return len(self._tasks)

    def start_task(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def decode(self, message: str | bytes) -> Json:
        if self._uses_msgpack and isinstance(message, bytes):
            try:
                value = msgspec.msgpack.decode(message)
            except (ValueError, RecursionError) as error:
                raise invalid_frame(f"invalid MessagePack: {error}") from None
        else:
            value = decode_json(message)
        if not isinstance(value, dict):
            raise invalid_frame("a frame must be an object")
        return value

    def encode(self, values: Iterable[object]) -> bytes:
        """A message for each value, as the bytes that go on the wire."""
        return b"".join([_with_header(self._first_byte, self._encoder.encode(value)) for value in values])

    def write_now(self, data: bytes) -> bool:
        """Write encoded messages without waiting, and return whether the socket has room for more."""
        transport = self._connection.transport
        if self._connection.protocol.state is not State.OPEN or transport.is_closing():
            return False  # `serve` is about to cancel every task
        transport.write(data)
        return not self._connection.paused

    async def write(self, data: bytes) -> None:
        """Write encoded messages, and wait until the socket has room for more."""
        if not self.write_now(data):
            with suppress(OSError):  # `serve` sees a lost connection too
                await self._connection.drain()

    async def send(self, value: object) -> None:
        await self.write(self.encode([value]))


def _with_header(first_byte: int, payload: bytes) -> bytes:
    """RFC 6455 framing, with no mask or extension. The library's would take a tenth of a token's time."""
    size = len(payload)
    if size < 126:
        return b"%c%c%b" % (first_byte, size, payload)
    if size < 2**16:
        return struct.pack("!BBH", first_byte, 126, size) + payload
    return struct.pack("!BBQ", first_byte, 127, size) + payload


def invalid_frame(problem: str) -> RequestError:
    return RequestError(problem, code="invalid_frame")
