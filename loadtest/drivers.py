"""Sends a request to a server, in whichever protocol its URL stands for."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import msgspec

from loadtest.transcript import Fault, Transcript
from streamsvc.protocol.frames import Error, Frame
from streamsvc.protocol.request import Json

Driver = Callable[[Json, Transcript], Awaitable[None]]

_frame = msgspec.json.Decoder(Frame | Error).decode
_chunk = msgspec.json.Decoder(Json).decode


@asynccontextmanager
async def connect(url: str, api_key: str | None = None) -> AsyncIterator[Driver]:
    """`ws://…` is streamsvc's WebSocket, `http://…/v1/stream` its SSE, and any other URL OpenAI's API."""
    root = url.rstrip("/")
    for suffix in ("/stream", "/chat/completions", "/v1"):
        root = root.removesuffix(suffix)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # llama.cpp drops kept-alive ones
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=2**20,
    ) as session:
        if urlsplit(url).scheme in ("ws", "wss"):
            async with aclosing(_WebSockets(session, f"{root}/v1/stream")) as sockets:
                yield sockets.send
        elif url.rstrip("/").endswith("/v1/stream"):
            yield _Events(session, root).send_for_frames
        else:
            yield _Events(session, root).send_for_chunks


class _WebSockets:
    """Each running request has a connection to itself, as with separate users. Idle ones are used again."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._idle: list[aiohttp.ClientWebSocketResponse] = []

    async def send(self, body: Json, transcript: Transcript) -> None:
        socket = self._idle.pop() if self._idle else await self._session.ws_connect(self._url)
        try:
            await socket.send_json(body | {"type": "generate", "id": (id := f"{transcript.start}")})
            async for message in socket:
                if message.type is aiohttp.WSMsgType.ERROR:
                    break
                if (frame := _frame(message.data)).id not in (id, None):
                    raise Fault("output after the end")
                transcript.frame(frame)
                if transcript.end is not None:
                    return self._idle.append(socket)
        finally:
            if transcript.end is None:
                await socket.close()

    async def aclose(self) -> None:
        await asyncio.gather(*(socket.close() for socket in self._idle))


class _Events:
    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self._session, self._root = session, root
        self._model: str | None = None

    async def send_for_frames(self, body: Json, transcript: Transcript) -> None:
        await self._post("stream", body, lambda data: transcript.frame(_frame(data)))

    async def send_for_chunks(self, body: Json, transcript: Transcript) -> None:
        if "model" not in body and self._model is None:
            async with self._session.get(f"{self._root}/v1/models", raise_for_status=True) as response:
                self._model = _chunk(await response.read())["data"][0]["id"]
        body = {"model": self._model, "stream": True, "stream_options": {"include_usage": True}} | body
        await self._post(
            "chat/completions",
            body,
            lambda data: transcript.chunk(None if data == b"[DONE]" else _chunk(data)),
        )

    async def _post(self, route: str, body: Json, on_data: Callable[[bytes], None]) -> None:
        async with self._session.post(f"{self._root}/v1/{route}", json=body) as response:
            if response.status != 200:
                fault = Fault(f"HTTP {response.status}")
                fault.add_note((await response.content.read(300)).decode(errors="replace"))
                raise fault
            async for line in response.content:
                if line.startswith(b"data:"):
                    on_data(line[5:].strip())
