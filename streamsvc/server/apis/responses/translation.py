"""One response of the Responses API: it joins the request's translation, the events and the stored turn."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.frames import Done, Frame, Start
from streamsvc.protocol.request import Json
from streamsvc.protocol.stored_turn import StoredTurn
from streamsvc.server.apis.interface import RequestContext, Translation
from streamsvc.server.apis.responses.events import ResponseEvents
from streamsvc.server.apis.responses.items import messages_of
from streamsvc.server.apis.responses.request import ResponseRequest
from streamsvc.server.transport import sse
from streamsvc.server.transport.http import Response, json_response

# An error names the field of our request. These have another name in this API.
_PARAM_NAMES = {"messages": "input", "response_format": "text.format", "verbosity": "text.verbosity"}


class ResponsesTranslation(Translation[Json]):
    def __init__(
        self,
        context: RequestContext,
        generation: Generation,
        request: ResponseRequest,
        previous: StoredTurn | None,
        response_events: ResponseEvents,
    ) -> None:
        super().__init__(context, generation)
        self.fields = request.fields
        self.response_events = response_events
        self._input_messages = request.input_messages
        self._previous = previous
        # Is given the finished turn before the last event is sent. A WebSocket session has its own rule.
        self.store_turn: Callable[[StoredTurn], None] | None = None
        if self.fields.store:
            self.store_turn = partial(context.turns.add, generation.id)

    @classmethod
    async def accept(cls, context: RequestContext, body: Any, lane: str | None = None) -> Self:
        pipeline = context.server.ready_pipeline()
        pipeline.check_health()
        request = await pipeline.run_in_thread(ResponseRequest, body)
        previous = await context.previous_turn(request.fields.previous_response_id)
        id = f"resp_{secrets.token_hex(24)}"
        try:
            chat_request = request.to_chat_request(previous.inherited if previous else [])
            generation = await pipeline.accept(chat_request, id, context.trace, previous)
        except RequestError as error:
            error.param = _PARAM_NAMES.get(error.param or "", error.param)
            raise
        response_events = ResponseEvents(id, pipeline.name, generation.request, request, lane)
        return cls(context, generation, request, previous, response_events)

    def events(self, frames: list[Frame]) -> list[Json]:
        ended = isinstance(frames[-1], Done)
        if not self.fields.generate:
            frames = _without_output(frames)
        events = list(self.response_events.translate(frames))
        if ended and self.store_turn:
            self.store_turn(self._finished_turn())
        return events

    def failure_event(self, error: RequestError) -> Json:
        return self.response_events.failed(error)

    def to_sse(self, event: Json) -> bytes:
        return sse.event(event, event["type"])

    async def respond(self) -> Response:
        if self.generation.request.stream:
            return await super().respond()
        async for _ in self.stream(list):
            pass
        if self.response_events.error:
            raise self.response_events.error
        return json_response(self.response_events.response)

    def _finished_turn(self) -> StoredTurn:
        if not self.fields.generate:
            previous = self._previous or StoredTurn([])
            return replace(previous, pending=previous.pending + self._input_messages)
        (reply,) = messages_of(self.response_events.output) or [{"role": "assistant", "content": ""}]
        return replace(self.generation.stored_turn(reply), instructed=bool(self.fields.instructions))


def _without_output(frames: list[Frame]) -> list[Frame]:
    """A warm-up (`generate: false`) makes one token, to fill the engine's cache. Its client sees none."""
    kept: list[Frame] = []
    for frame in frames:
        if isinstance(frame, Start):
            kept.append(frame)
        elif isinstance(frame, Done):
            usage = replace(frame.usage, completion_tokens=0, reasoning_tokens=0)
            kept.append(replace(frame, finish_reason="stop", usage=usage))
    return kept
