"""A WebSocket that carries JSON or MessagePack objects, and the tasks of the requests that are on it."""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from streamsvc.protocol.frames import MSGPACK
from streamsvc.protocol.request import Json
from streamsvc.server.transport import decoding
from streamsvc.server.transport.request_memory import RequestMemory, Reservation
from streamsvc.server.transport.websocket_connection import MeteredConnection

# The first byte of an unfragmented message: the FIN bit and the opcode.
_TEXT_MESSAGE = 0x81
_BINARY_MESSAGE = 0x82


class WebSocket:
    def __init__(self, connection: MeteredConnection, memory: RequestMemory) -> None:
        self._connection = connection
        self._uses_msgpack = connection.subprotocol == MSGPACK
        self._encoder = msgspec.msgpack.Encoder() if self._uses_msgpack else msgspec.json.Encoder()
        self._first_byte = _BINARY_MESSAGE if self._uses_msgpack else _TEXT_MESSAGE
        self._tasks: set[asyncio.Task[None]] = set()
        self._message_memory = Reservation(memory)  # for the message that is being handled
        self._decoded_size = 0

    async def serve(self, handle: Callable[[str | bytes], Awaitable[None]]) -> None:
        """Pass each message to `handle`. When the connection ends, cancel its tasks, and so their jobs."""
        try:
            with suppress(ConnectionClosed):
                async for message in self._connection:
                    self._connection.message_taken()
                    with self._message_memory:
                        self._message_memory.record(len(message))
                        await handle(message)
                    del message  # or an idle connection would keep its last one
        finally:
            for task in self._tasks:
                task.cancel()

    @property
    def task_count(self) -> int:
        return len(self._tasks)

    def start_task(self, work: Callable[[Reservation], Coroutine[Any, Any, None]]) -> None:
        """Run the request that was last decoded. Raises `RequestError` if there is no memory for it."""
        self._message_memory.resize(self._decoded_size)
        memory = self._message_memory.hand_over()
        task = asyncio.create_task(work(memory))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: memory.release())

    async def decode(self, message: str | bytes) -> Json:
        if self._uses_msgpack and isinstance(message, bytes):
            value, self._decoded_size = await decoding.from_msgpack(message)
        else:
            value, self._decoded_size = await decoding.from_json(message)
        if not isinstance(value, dict):
            raise decoding.invalid_frame("a frame must be an object")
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
