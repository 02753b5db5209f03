"""Sends a request to a server, in whichever protocol its URL stands for.

`connect` gives a `LoadGenerator` its driver, which passes all that the server sends to a `Transcript`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import msgspec

from loadtest.transcript import RequestFailure, Transcript
from streamsvc.protocol.frames import Error, Frame
from streamsvc.protocol.request import Json

# Sends one request's body, and records its reply in the transcript.
Driver = Callable[[Json, Transcript], Awaitable[None]]

decode_frame = msgspec.json.Decoder(Frame | Error).decode
_decode_object = msgspec.json.Decoder(Json).decode

_ERROR_BODY_BYTES = 300  # how much of a refusal's body is kept


def decode_chunk(data: bytes) -> Json | None:
    """A chunk of a streamed chat completion, or None for the `[DONE]` that ends the stream."""
    return None if data == b"[DONE]" else _decode_object(data)


@asynccontextmanager
async def connect(url: str, api_key: str | None = None) -> AsyncIterator[Driver]:
    """`ws://…` is streamsvc's WebSocket, `http://…/v1/stream` its SSE, and any other URL OpenAI's API."""
    root = url.rstrip("/")
    for suffix in ("/stream", "/chat/completions", "/v1"):
        root = root.removesuffix(suffix)
    async with aiohttp.ClientSession(
        # Each request has a new connection, because llama.cpp drops those that are kept alive.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=2**20,
    ) as session:
        if urlsplit(url).scheme in ("ws", "wss"):
            async with aclosing(_WebSocketDriver(session, f"{root}/v1/stream")) as driver:
                yield driver.send
        elif url.rstrip("/").endswith("/v1/stream"):
            yield _SseDriver(session, root).send_to_frames_api
        else:
            yield _SseDriver(session, root).send_to_chat_completions


class _WebSocketDriver:
    """Each running request has a connection to itself, as with separate users. Idle ones are used again."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self._idle_sockets: list[aiohttp.ClientWebSocketResponse] = []

    async def send(self, body: Json, transcript: Transcript) -> None:
        socket = self._idle_sockets.pop() if self._idle_sockets else await self._session.ws_connect(self._url)
        request_id = str(transcript.start)
        try:
            await socket.send_json(body | {"type": "generate", "id": request_id})
            async for message in socket:
                if message.type is aiohttp.WSMsgType.ERROR:
                    break
                frame = decode_frame(message.data)
                if frame.id not in (request_id, None):  # it belongs to this connection's previous request
                    raise RequestFailure("output after the end")
                transcript.record_frame(frame)
                if transcript.end is not None:
                    self._idle_sockets.append(socket)
                    return
        finally:
            if transcript.end is None:
                await socket.close()

    async def aclose(self) -> None:
        await asyncio.gather(*(socket.close() for socket in self._idle_sockets))


class _SseDriver:
    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self._session = session
        self._root = root
        self._default_model: str | None = None

    async def send_to_frames_api(self, body: Json, transcript: Transcript) -> None:
        await self._post("stream", body, lambda data: transcript.record_frame(decode_frame(data)))

    async def send_to_chat_completions(self, body: Json, transcript: Transcript) -> None:
        if "model" not in body and self._default_model is None:
            self._default_model = await self._first_listed_model()
        defaults = {"model": self._default_model, "stream": True, "stream_options": {"include_usage": True}}
        await self._post(
            "chat/completions", defaults | body, lambda data: transcript.record_chunk(decode_chunk(data))
        )

    async def _first_listed_model(self) -> str:
        async with self._session.get(f"{self._root}/v1/models", raise_for_status=True) as response:
            model: str = _decode_object(await response.read())["data"][0]["id"]
        return model

    async def _post(self, route: str, body: Json, on_data: Callable[[bytes], None]) -> None:
        async with self._session.post(f"{self._root}/v1/{route}", json=body) as response:
            if response.status != 200:
                error_body = await response.content.read(_ERROR_BODY_BYTES)
                raise RequestFailure(f"HTTP {response.status}", details=error_body.decode(errors="replace"))
            async for line in response.content:
                if line.startswith(b"data:"):
                    on_data(line.removeprefix(b"data:").strip())
