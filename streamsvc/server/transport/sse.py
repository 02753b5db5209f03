"""Server-sent events. Their data is JSON, which has no line break, so no text can forge an event."""

import msgspec

from streamsvc.server.transport.http import Response, StreamedBody

_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",  # a proxy that compressed the stream would have to buffer it
    "x-accel-buffering": "no",
}
_encode_json = msgspec.json.Encoder().encode


def response(events: StreamedBody) -> Response:
    return Response(200, events, _HEADERS, keep_alive=b": keep-alive\n\n")


def event(data: object, name: str | None = None, id: int | None = None) -> bytes:
    lines = b"data: %b\n\n" % _encode_json(data)
    if id is not None:
        lines = b"id: %d\n%b" % (id, lines)
    if name is not None:
        lines = b"event: %b\n%b" % (name.encode(), lines)
    return lines
