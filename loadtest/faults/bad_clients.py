"""Clients that misbehave as real ones do: they stall, cancel, hang up, or send half a request.

The fault runs use them. Each has a connection of its own, with a small receive buffer.
"""

import asyncio
import random
import socket
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec

from loadtest.drivers import decode_chunk, decode_frame
from loadtest.transcript import RequestFailure, Transcript, error_code
from streamsvc.protocol.request import Json

RouteName = Literal["websocket", "sse", "resumable", "chat"]
Behaviour = Literal["reads", "stalls", "cancels", "hangs up"]

CANCELLABLE_ROUTES: tuple[RouteName, ...] = ("websocket", "resumable")
HUNG_UP = "hung up"  # a transcript's error, if its client hung up on purpose

_HTTP_PATHS = {"sse": "/v1/stream", "resumable": "/v1/streams", "chat": "/v1/chat/completions"}
_REQUEST_ID = "x" * 200  # every frame repeats the id, and long frames fill buffers sooner
_UPGRADE_REQUEST = (
    b"GET /v1/stream HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def _socket_with_small_buffer(address_info: tuple[Any, ...]) -> socket.socket:
    family, kind, protocol, *_ = address_info
    new_socket = socket.socket(family, kind, protocol)
    new_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return new_socket


@dataclass
class StreamingClient:
    """Sends a request and reads its stream, by default to the end.

    One that cancels or hangs up does so after `seconds`. One that stalls waits that long before it reads
    its first frame.
    """

    address: str
    route: RouteName
    behaviour: Behaviour = "reads"
    seconds: float = 0

    async def send(self, body: Json) -> Transcript:
        transcript = Transcript(time.perf_counter())
        hang_up_after = self.seconds if self.behaviour == "hangs up" else None
        connector = aiohttp.TCPConnector(socket_factory=_socket_with_small_buffer)
        async with aiohttp.ClientSession(
            f"http://{self.address}", connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            try:
                with ExitStack() as cleanup:
                    async with asyncio.timeout(hang_up_after):
                        await self._read(session, cleanup, body, transcript)
            except TimeoutError:
                transcript.error = HUNG_UP
            except RequestFailure as failure:
                transcript.error = str(failure)
            except aiohttp.WSServerHandshakeError as refusal:
                transcript.error = f"HTTP {refusal.status}"
            except aiohttp.ClientError as error:
                transcript.error = f"connection: {error!r}"
        return transcript

    async def _read(
        self, session: aiohttp.ClientSession, cleanup: ExitStack, body: Json, transcript: Transcript
    ) -> None:
        open_stream = self._websocket_messages if self.route == "websocket" else self._sse_data
        async with aclosing(open_stream(session, cleanup, body)) as stream:
            async for data in stream:
                if self.route == "chat":
                    transcript.record_chunk(decode_chunk(data))
                else:
                    transcript.record_frame(decode_frame(data))
        if transcript.end is None:
            raise RequestFailure("no ending")

    async def _websocket_messages(
        self, session: aiohttp.ClientSession, cleanup: ExitStack, body: Json
    ) -> AsyncGenerator[bytes, None]:
        """After `done` it sends an empty message, to which the server answers with an error that has no id.

        Reading up to that answer shows whether the server sent anything more for the request.
        """
        websocket = await session.ws_connect("/v1/stream")
        await websocket.send_json(body | {"type": "generate", "id": _REQUEST_ID})
        response = websocket._response  # aiohttp has no public way to a WebSocket's transport
        await self._misbehave(
            response, cleanup, lambda: websocket.send_json({"type": "cancel", "id": _REQUEST_ID})
        )
        async for message in websocket:
            frame = decode_frame(message.data)
            if frame.id is None:
                return
            yield message.data
            if frame.type == "done":
                await websocket.send_str("")

    async def _sse_data(
        self, session: aiohttp.ClientSession, cleanup: ExitStack, body: Json
    ) -> AsyncGenerator[bytes, None]:
        path = _HTTP_PATHS[self.route]
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        response = await session.post(path, json=body | streaming)
        if response.status != 200:
            raise RequestFailure(error_code(await response.json()))
        if self.route == "resumable":
            path = (await response.json())["url"]
            response = await session.get(path)
        await self._misbehave(response, cleanup, lambda: session.delete(path))
        async for line in response.content:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()

    async def _misbehave(
        self, response: aiohttp.ClientResponse, cleanup: ExitStack, cancel: Callable[[], Awaitable[object]]
    ) -> None:
        """Called once the stream is open. It schedules the cancellation, or waits out the stall."""

        async def cancel_later() -> None:
            await asyncio.sleep(self.seconds)
            await cancel()

        cleanup.callback(response.close)
        transport = response.connection.transport if response.connection else None
        if self.behaviour == "cancels":
            canceller = asyncio.create_task(cancel_later())
            cleanup.callback(canceller.cancel)
        elif self.behaviour == "stalls" and transport:
            transport.pause_reading()
            await asyncio.sleep(self.seconds)
            transport.resume_reading()


async def send_half(address: str, body: Json, rng: random.Random, seconds: float) -> None:
    """Stop in the middle of an HTTP request or a WebSocket frame, wait, and hang up."""
    data = msgspec.json.encode(body)
    post_head = b"POST /v1/stream HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    # A text frame with a 16-bit length, and a mask of zeros, which leaves the data as it is.
    frame_head = b"\x81\xfe" + len(data).to_bytes(2) + bytes(4)
    request = rng.choice([post_head, _UPGRADE_REQUEST + frame_head]) + data

    host, port = address.split(":")
    _, writer = await asyncio.open_connection(host, int(port))
    writer.write(request[: rng.randrange(len(request))])
    await asyncio.sleep(seconds)
    writer.close()
    with suppress(ConnectionError):
        await writer.wait_closed()
