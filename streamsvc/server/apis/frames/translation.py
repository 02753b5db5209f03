"""A request of our own API. Its events are the frames themselves, so all that it adds is stored turns."""

import asyncio
import secrets
from typing import Any, Self

from msgspec import Struct

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Done, Error, Frame
from streamsvc.protocol.reply import fold
from streamsvc.protocol.request import checked
from streamsvc.server.apis.interface import RequestContext, Translation
from streamsvc.server.transport import sse


class _ChainingFields(Struct):
    store: bool | None = None
    previous_response_id: str | None = None


class FramesTranslation(Translation[Frame | Error]):
    def __init__(self, context: RequestContext, generation: Generation, *, store: bool) -> None:
        super().__init__(context, generation)
        self._store = store
        self._frames_to_store: list[Frame] = []
        self.ended = False  # the last event has been made

    @classmethod
    async def accept(
        cls,
        context: RequestContext,
        body: Any,
        id: str | None = None,
        cancelled: asyncio.Future[None] | None = None,
    ) -> Self:
        if id is None:
            # All clients' POSTs store their turns in one place, so an id must be impossible to guess.
            id = f"req_{secrets.token_urlsafe(16)}"
        pipeline = context.server.ready_pipeline()
        chaining = _take_chaining_fields(body)
        previous = await context.previous_turn(chaining.previous_response_id)
        if previous and isinstance(body.get("messages"), list):
            body["messages"] = previous.inherited + body["messages"]
        generation = await pipeline.accept(body, id, context.trace, previous, cancelled)
        return cls(context, generation, store=bool(chaining.store))

    def events(self, frames: list[Frame]) -> list[Frame | Error]:
        self.ended = isinstance(frames[-1], Done)
        if self._store:
            self._frames_to_store += frames
            if self.ended:
                turn = self.generation.stored_turn(fold(self._frames_to_store).message)
                self.context.turns.add(self.generation.id, turn)
        return [*frames]

    def failure_event(self, error: RequestError) -> Error:
        self.ended = True
        return self.generation.error_frame(error)

    def to_sse(self, event: Frame | Error) -> bytes:
        return sse.event(event, event.type, event.seq)


def _take_chaining_fields(body: Any) -> _ChainingFields:
    """Removes them from `body`. One that is no object is left for the pipeline to refuse."""
    if not isinstance(body, dict):
        return _ChainingFields()
    fields = {name: body.pop(name, None) for name in _ChainingFields.__struct_fields__}
    return checked(fields, _ChainingFields)
