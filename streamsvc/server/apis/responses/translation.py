"""One response of OpenAI's Responses API, over whichever transport."""

import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Self

from msgspec.structs import replace

from streamsvc.pipeline.core import Pipeline
from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Done, Frame, Start
from streamsvc.protocol.request import Json
from streamsvc.protocol.stored_turn import Past
from streamsvc.server.apis.responses.events import Events
from streamsvc.server.apis.responses.items import messages_of
from streamsvc.server.apis.responses.request import Create
from streamsvc.server.monitor import Trace
from streamsvc.server.turn_store import Turns

_PARAMS = {"messages": "input", "response_format": "text.format", "verbosity": "text.verbosity"}


class Exchange:
    def __init__(self, create: Create, parent: Past | None, generation: Generation, events: Events) -> None:
        self._fields, self._input, self._parent = create.fields, create.input, parent
        self.generation, self.events, self.store = generation, events, create.fields.store
        self.on_end: Callable[[Past], None] | None = None  # called before the last event is sent

    @classmethod
    async def accept(
        cls, pipeline: Pipeline, turns: Turns, body: Any, trace: Trace, lane: str | None = None
    ) -> Self:
        pipeline.check_health()
        create = await pipeline.in_turn(Create, body)
        past = turns.find(create.fields.previous_response_id)
        messages, id = create.messages(past.inherited if past else []), f"resp_{secrets.token_hex(24)}"
        try:
            generation = await pipeline.accept(create.request(messages), id, trace, past)
        except RequestError as error:
            error.param = _PARAMS.get(error.param or "", error.param)
            raise
        return cls(create, past, generation, Events(id, pipeline.name, generation.request, create, lane))

    async def batches(
        self, send: Callable[[list[Json]], bool] | None = None
    ) -> AsyncGenerator[list[Json], None]:
        """As `Generation.batches`, in events. One that fails ends with `response.failed`."""
        shortcut = None if send is None else lambda frames: send(self._translate(frames))
        async with aclosing(self.generation.batches(shortcut)) as batches:
            async for frames in batches:
                yield self._translate(frames)
        if error := self.generation.error:
            yield [self.events.failed(error)]

    async def whole(self) -> Json:
        async for _ in self.batches():
            pass
        if error := self.generation.error:
            raise error
        return self.events.response

    def _translate(self, frames: list[Frame]) -> list[Json]:
        ended = isinstance(frames[-1], Done)
        events = list(self.events.of(frames if self._fields.generate else _without_output(frames)))
        if ended and self.on_end:
            self.on_end(self._past())
        return events

    def _past(self) -> Past:
        if not self._fields.generate:
            parent = self._parent or Past([])
            return replace(parent, pending=parent.pending + self._input)
        (reply,) = messages_of(self.events.output) or [{"role": "assistant", "content": ""}]
        return replace(self.generation.past(reply), instructed=bool(self._fields.instructions))


def _without_output(frames: list[Frame]) -> list[Frame]:
    """A warm-up's one token is of no use."""
    return [
        replace(
            frame, finish_reason="stop", usage=replace(frame.usage, completion_tokens=0, reasoning_tokens=0)
        )
        if isinstance(frame, Done)
        else frame
        for frame in frames
        if isinstance(frame, Start | Done)
    ]
