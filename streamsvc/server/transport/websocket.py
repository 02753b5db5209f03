"""What any of our WebSocket protocols needs: requests in tasks of their own, and two ways to send."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from struct import pack
from typing import TYPE_CHECKING, Any

import msgspec
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import MSGPACK
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import decode_json
from streamsvc.server.transport.http import Head
from streamsvc.server.turn_store import Turns

if TYPE_CHECKING:
    from streamsvc.server.app import App

_TEXT, _BINARY = 0x81, 0x82  # with the bit of a final fragment


class Session(ABC):
    def __init__(self, app: "App", head: Head, socket: ServerConnection) -> None:
        self._app, self._head, self._socket = app, head, socket
        self._binary = socket.subprotocol == MSGPACK
        self._encode = (msgspec.msgpack.Encoder() if self._binary else msgspec.json.Encoder()).encode
        self._turns = Turns(app.turn_holders, limits.TURN_BYTES_A_CONNECTION)
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        try:
            with suppress(ConnectionClosed):
                async for data in self._socket:
                    await self._handle(data)
        finally:
            for task in self._tasks:
                task.cancel()  # which aborts its job
            self._turns.clear()

    @abstractmethod
    async def _handle(self, data: str | bytes) -> None: ...

    def _decode(self, data: str | bytes) -> Json:
        packed = self._binary and isinstance(data, bytes)
        try:
            frame = msgspec.msgpack.decode(data) if packed else decode_json(data)  # type: ignore[arg-type]
        except (ValueError, RecursionError) as error:
            raise bad_frame(f"invalid MessagePack: {error}") from None
        if not isinstance(frame, dict):
            raise bad_frame("a frame must be an object")
        return frame

    def _spawn(self, request: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(request))
        task.add_done_callback(self._tasks.discard)

    def _send_now(self, frames: Iterable[object]) -> bool:
        """Says whether there is room for more."""
        transport = self._socket.transport
        if self._socket.protocol.state is not State.OPEN or transport.is_closing():
            return False  # `run` is about to end every request
        opcode = _BINARY if self._binary else _TEXT
        transport.write(b"".join([_framed(opcode, self._encode(frame)) for frame in frames]))
        return not self._socket.paused

    async def _send(self, frame: object) -> None:
        with suppress(ConnectionClosed):  # `run` sees it too, and ends every request
            await self._socket.send(self._encode(frame), text=not self._binary)


def _framed(opcode: int, data: bytes) -> bytes:
    """RFC 6455, with no mask or extension. Framing by websockets takes a tenth of a frame's time."""
    if (size := len(data)) < 126:
        return b"%c%c%b" % (opcode, size, data)
    return (pack("!BBH", opcode, 126, size) if size < 2**16 else pack("!BBQ", opcode, 127, size)) + data


def bad_frame(problem: str) -> RequestError:
    return RequestError(problem, code="invalid_frame")
