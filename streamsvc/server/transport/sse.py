"""Server-sent events. Their data is JSON, which has no line break, so no text can forge an event."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

import msgspec

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.frames import Content, Error, Frame
from streamsvc.protocol.request import Json
from streamsvc.server.apis.chat_completions import Completion, error_body
from streamsvc.server.apis.responses.translation import Exchange
from streamsvc.server.transport.http import Response, Streamed, Write

Events = AsyncGenerator[bytes, None]

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",  # a proxy that compresses must buffer
    "x-accel-buffering": "no",
}
_json = msgspec.json.Encoder().encode


def response(events: Streamed) -> Response:
    return Response(200, events, _HEADERS, keep_alive=b": keep-alive\n\n")


def event(frame: Frame | Error) -> bytes:
    return b"event: %b\nid: %d\ndata: %b\n\n" % (frame.type.encode(), frame.seq, _json(frame))


async def frames(generation: Generation, write: Write) -> Events:
    async with aclosing(generation.batches(lambda batch: write(b"".join(map(event, batch))))) as batches:
        async for batch in batches:
            yield b"".join(map(event, batch))
    if generation.error:
        yield event(generation.error_frame())


async def chunks(generation: Generation, completion: Completion, write: Write) -> Events:
    """OpenAI's stream. One that fails has an error in place of its finish reason and `[DONE]`."""
    before, _, after = _data(completion.chunks([Content("", 0, "*")])).rpartition(b'"*"')
    plain = not generation.request.logprobs

    def encoded(batch: list[Frame]) -> bytes:
        if plain and len(batch) == 1 and isinstance(frame := batch[0], Content):  # as nearly all are
            return before + _json(frame.text) + after
        return _data(completion.chunks(batch))

    async with aclosing(generation.batches(lambda batch: write(encoded(batch)))) as batches:
        async for batch in batches:
            yield encoded(batch)
    yield _data([error_body(generation.error)]) if generation.error else b"data: [DONE]\n\n"


async def response_events(exchange: Exchange, write: Write) -> Events:
    def encoded(events: list[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _json(event)) for event in events
        )

    async with aclosing(exchange.batches(lambda events: write(encoded(events)))) as batches:
        async for events in batches:
            yield encoded(events)


def _data(values: Iterable[object]) -> bytes:
    return b"".join(b"data: %b\n\n" % _json(value) for value in values)
