"""The routes of `/v1/streams`: a POST starts a stream, and an `EventSource` reads it and can reconnect."""

import secrets

from streamsvc.server.apis.frames.translation import FramesTranslation
from streamsvc.server.apis.interface import HttpRequest
from streamsvc.server.transport import sse
from streamsvc.server.transport.http import Response, json_response


async def start(request: HttpRequest) -> Response:
    # The id is all that a reader needs, since an `EventSource` can't send a key. So it is a secret.
    id = f"stream_{secrets.token_urlsafe(24)}"
    translation = await FramesTranslation.accept(request.context, await request.json(), id)
    batches = translation.stream(lambda frames: [translation.to_sse(frame) for frame in frames])
    request.context.server.streams.start(translation.generation, batches, request.context.memory)
    return json_response({"id": id, "url": f"/v1/streams/{id}"})


async def read(request: HttpRequest) -> Response:
    stream = request.context.server.streams.find(request.last_segment)
    events = stream.read_after(request.head.headers.get("last-event-id", ""))
    if events is None:
        return Response(204)  # tells an `EventSource` not to reconnect
    return sse.response(lambda write_now: events)


async def cancel(request: HttpRequest) -> Response:
    request.context.server.streams.find(request.last_segment).cancel()
    return Response(204)
