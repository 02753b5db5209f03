"""`/v1/stream` over a WebSocket: many requests at once, told apart by the ids that the client gives them."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from websockets.asyncio.server import ServerConnection

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Done, Error, Frame
from streamsvc.protocol.request import Json
from streamsvc.protocol.text import well_formed
from streamsvc.server.transport.http import Head
from streamsvc.server.transport.websocket import Session, bad_frame
from streamsvc.server.turn_store import accept_chained

if TYPE_CHECKING:
    from streamsvc.server.app import App


@dataclass
class _Open:
    """A request that has not had its last frame."""

    generation: Generation | None = None  # None while its prompt is being encoded
    cancelled: bool = False


class FrameSession(Session):
    def __init__(self, app: "App", head: Head, socket: ServerConnection) -> None:
        super().__init__(app, head, socket)
        self._open: dict[str, _Open] = {}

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
                    raise bad_frame(
                        f"the frame needs an `id`: a string of up to {limits.ID_LENGTH} characters"
                    )
                case _:
                    raise bad_frame('the frame\'s `type` must be "generate" or "cancel"')
        except RequestError as error:
            self._app.trace(self._head, id or "").failed(error.code)
            # Under a running request's id, this would read as that request's end.
            await self._send(Error(None if id in self._open else id, 0, error.code, error.message))

    def _generate(self, id: str, body: Json) -> None:
        if id in self._open:
            raise RequestError(f"a request with the id {id!r} is still running", code="duplicate_id")
        # An ended request keeps its task until a stalled client has taken the last frame.
        if len(self._open) >= (most := limits.REQUESTS_A_CONNECTION) or len(self._tasks) >= 2 * most:
            raise RequestError(f"a connection takes {most:,} requests at once", code="too_many_requests")
        self._open[id] = _Open()
        self._spawn(self._stream(id, body))

    def _cancel(self, id: str) -> None:
        if request := self._open.get(id):  # otherwise it has just ended, which is no fault of the client's
            request.cancelled = True
            if request.generation:
                request.generation.cancel()

    async def _stream(self, id: str, body: Json) -> None:
        request, trace = self._open[id], self._app.trace(self._head, id)
        last: Frame | Error
        try:
            pipeline = self._app.ready_pipeline()
            request.generation = generation = await accept_chained(pipeline, self._turns, body, id, trace)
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


def _id_of(frame: Json) -> str | None:
    id = frame.pop("id", None)
    return well_formed(id) if isinstance(id, str) and len(id) <= limits.ID_LENGTH else None
