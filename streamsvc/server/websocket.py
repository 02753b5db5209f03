"""One WebSocket connection, and the requests that share it."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed
from websockets.protocol import State

from streamsvc.generation import Generation
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import MSGPACK, Done, Error, Frame
from streamsvc.protocol.text import decode_json, well_formed
from streamsvc.server.http import Head

if TYPE_CHECKING:
    from streamsvc.server.app import App


@dataclass
class _Open:
    """A request that has not had its last frame."""

    generation: Generation | None = None  # None while its prompt is being encoded
    cancelled: bool = False


class Session:
    def __init__(self, app: "App", head: Head, socket: ServerConnection) -> None:
        self._app, self._head, self._socket = app, head, socket
        self._binary = socket.subprotocol == MSGPACK
        self._encode = (msgspec.msgpack.Encoder() if self._binary else msgspec.json.Encoder()).encode
        self._open: dict[str, _Open] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        try:
            with suppress(ConnectionClosed):
                async for data in self._socket:
                    await self._handle(data)
        finally:
            for task in self._tasks:
                task.cancel()  # which aborts its job

    async def _handle(self, data: str | bytes) -> None:
        id = None
        try:
            frame = self._decode(data)
            id = _id_of(frame)
            match frame.pop("type", None):
                case "generate" if id is not None:
                    self._generate(id, frame)
                case "cancel" if id is not None:
                    self._cancel(id)
                case "generate" | "cancel":
                    raise _bad_frame(
                        f"the frame needs an `id`: a string of up to {limits.ID_LENGTH} characters"
                    )
                case _:
                    raise _bad_frame('the frame\'s `type` must be "generate" or "cancel"')
        except RequestError as error:
            self._app.trace(self._head, id or "").failed(error.code)
            # Under a running request's id, this would read as that request's end.
            await self._send(Error(None if id in self._open else id, 0, error.code, error.message))

    def _decode(self, data: str | bytes) -> dict[str, Any]:
        try:
            frame = (
                msgspec.msgpack.decode(data)
                if self._binary and isinstance(data, bytes)
                else decode_json(data)
            )
        except (ValueError, RecursionError) as error:
            raise _bad_frame(f"invalid MessagePack: {error}") from None
        if not isinstance(frame, dict):
            raise _bad_frame("a frame must be an object")
        return frame

    def _generate(self, id: str, body: dict[str, Any]) -> None:
        if id in self._open:
            raise RequestError(f"a request with the id {id!r} is still running", code="duplicate_id")
        # An ended request keeps its task until a stalled client has taken the last frame.
        if len(self._open) >= (most := limits.REQUESTS_A_CONNECTION) or len(self._tasks) >= 2 * most:
            raise RequestError(f"a connection takes {most:,} requests at once", code="too_many_requests")
        self._open[id] = _Open()
        self._tasks.add(task := asyncio.create_task(self._stream(id, body)))
        task.add_done_callback(self._tasks.discard)

    def _cancel(self, id: str) -> None:
        if request := self._open.get(id):  # otherwise it has just ended, which is no fault of the client's
            request.cancelled = True
            if request.generation:
                request.generation.cancel()

    async def _stream(self, id: str, body: dict[str, Any]) -> None:
        request, trace = self._open[id], self._app.trace(self._head, id)
        last: Frame | Error
        try:
            request.generation = generation = await self._app.ready_pipeline().accept(body, id, trace)
            if request.cancelled:
                generation.cancel()
            async with aclosing(generation.batches(self._send_now)) as batches:
                async for batch in batches:
                    for last in batch:
                        if not isinstance(last, Done):
                            await self._send(last)
            if generation.error:
                last = generation.error_frame()
        except Exception as failure:
            error = trace.refusal(failure)
            last = Error(id, 0, error.code, error.message)
        del self._open[id]  # first, so that the client may use the id again as soon as it sees the end
        await self._send(last)

    def _send_now(self, frames: list[Frame]) -> bool:
        protocol, transport = self._socket.protocol, self._socket.transport
        if protocol.state is not State.OPEN or transport.is_closing():
            return False  # `run` is about to end every request
        for frame in frames:
            (protocol.send_binary if self._binary else protocol.send_text)(self._encode(frame))
        transport.write(b"".join(protocol.data_to_send()))
        return not self._socket.paused

    async def _send(self, frame: Frame | Error) -> None:
        with suppress(ConnectionClosed):  # `run` sees it too, and ends every request
            await self._socket.send(self._encode(frame), text=not self._binary)


def _id_of(frame: dict[str, Any]) -> str | None:
    id = frame.pop("id", None)
    return well_formed(id) if isinstance(id, str) and len(id) <= limits.ID_LENGTH else None


def _bad_frame(problem: str) -> RequestError:
    return RequestError(problem, code="invalid_frame")
