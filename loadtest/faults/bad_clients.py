"""Clients that misbehave as real ones do. Each has a connection of its own, with small buffers."""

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

from loadtest.transcript import Fault, Transcript, error_code
from streamsvc.protocol.frames import Error, Frame
from streamsvc.protocol.request import Json

Route = Literal["websocket", "sse", "resumable", "chat"]
Habit = Literal["stays", "stalls", "cancels", "hangs up"]
CAN_CANCEL: tuple[Route, ...] = "websocket", "resumable"

_frame = msgspec.json.Decoder(Frame | Error).decode
_ID = "x" * 200  # long frames fill buffers sooner
_UPGRADE = (
    b"GET /v1/stream HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def _narrow_socket(address: tuple[Any, ...]) -> socket.socket:
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return narrow


@dataclass
class Visitor:
    """It cancels or hangs up `seconds` after it began, or else stalls that long at its first frame."""

    address: str
    route: Route
    habit: Habit = "stays"
    seconds: float = 0

    async def visit(self, body: Json) -> Transcript:
        transcript = Transcript(time.perf_counter())
        connector = aiohttp.TCPConnector(socket_factory=_narrow_socket)
        async with aiohttp.ClientSession(
            f"http://{self.address}", connector=connector, timeout=aiohttp.ClientTimeout()
        ) as self._session:
            self._leave = ExitStack()
            try:
                async with asyncio.timeout(self.seconds if self.habit == "hangs up" else None):
                    await self._read(body, transcript)
            except TimeoutError:
                transcript.error = "left"
            except Fault as fault:
                transcript.error = str(fault)
            except aiohttp.WSServerHandshakeError as refusal:
                transcript.error = f"HTTP {refusal.status}"
            except aiohttp.ClientError as error:
                transcript.error = f"connection: {error!r}"
            finally:
                self._leave.close()
        return transcript

    async def _read(self, body: Json, transcript: Transcript) -> None:
        source = self._websocket(body) if self.route == "websocket" else self._events(body)
        async with aclosing(source):
            async for data in source:
                if self.route == "chat":
                    transcript.chunk(None if data == b"[DONE]" else msgspec.json.decode(data))
                else:
                    transcript.frame(_frame(data))
        if transcript.end is None:
            raise Fault("no ending")

    async def _websocket(self, body: Json) -> AsyncGenerator[bytes, None]:
        link = await self._session.ws_connect("/v1/stream")
        await link.send_json(body | {"type": "generate", "id": _ID})
        await self._misbehave(link._response, lambda: link.send_json({"type": "cancel", "id": _ID}))
        async for message in link:
            if (frame := _frame(message.data)).id is None:
                return
            yield message.data
            if frame.type == "done":  # a second ending would come before the answer to this
                await link.send_str("")

    async def _events(self, body: Json) -> AsyncGenerator[bytes, None]:
        path = {"sse": "/v1/stream", "resumable": "/v1/streams", "chat": "/v1/chat/completions"}[self.route]
        options = {"stream": True, "stream_options": {"include_usage": True}}
        response = await self._session.post(path, json=body | options)
        if response.status != 200:
            raise Fault(error_code(await response.json()))
        if self.route == "resumable":
            response = await self._session.get(path := (await response.json())["url"])
        await self._misbehave(response, lambda: self._session.delete(path))
        async for line in response.content:
            if line.startswith(b"data:"):
                yield line[5:].strip()

    async def _misbehave(
        self, response: aiohttp.ClientResponse, cancel: Callable[[], Awaitable[object]]
    ) -> None:
        async def cancel_later() -> None:
            await asyncio.sleep(self.seconds)
            await cancel()

        self._leave.callback(response.close)
        if self.habit == "cancels":
            self._leave.callback(asyncio.create_task(cancel_later()).cancel)
        elif self.habit == "stalls" and response.connection and (transport := response.connection.transport):
            transport.pause_reading()
            await asyncio.sleep(self.seconds)
            transport.resume_reading()


async def send_half(address: str, body: Json, rng: random.Random, seconds: float) -> None:
    """Stop in the middle of an HTTP request or a WebSocket frame, wait, and hang up."""
    data = msgspec.json.encode(body)
    post = b"POST /v1/stream HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
    frame = _UPGRADE + b"\x81\xfe" + len(data).to_bytes(2) + bytes(4)
    whole = rng.choice([post, frame]) + data
    host, port = address.split(":")
    _, writer = await asyncio.open_connection(host, int(port))
    writer.write(whole[: rng.randrange(len(whole))])
    await asyncio.sleep(seconds)
    writer.close()
    with suppress(ConnectionError):
        await writer.wait_closed()
