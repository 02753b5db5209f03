"""Streams that outlive their connections. Each keeps all its events, so a reader can start from any."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport import sse

_EVENTS_PER_WRITE = 512  # a reader that stalls holds this many in a socket buffer, not the whole stream


@dataclass(frozen=True)
class Bounds:
    streams: int = 4096
    stream_bytes: int = 32 * 2**20
    total_bytes: int = 256 * 2**20
    unread_seconds: float = 30  # after this long with no reader, a stream is cancelled
    kept_seconds: float = 300  # after its end


def new_id() -> str:
    """It is all that a reader needs, since an `EventSource` can't send a key."""
    return f"stream_{secrets.token_urlsafe(24)}"


class Stream:
    def __init__(self, generation: Generation, unread_seconds: float) -> None:
        self.generation, self._unread_seconds = generation, unread_seconds
        self.size = 0
        self.ended = False
        self._events: list[bytes] = []  # by `seq`
        self._news = asyncio.Event()
        self._readers = 0
        self._abandon = self._await_reader()

    def append(self, events: list[bytes], *, last: bool = False) -> None:
        self._events += events
        self.size += sum(map(len, events))
        self.ended = last
        if last:
            self._abandon.cancel()
        self._news.set()
        self._news = asyncio.Event()

    def after(self, last_event_id: str) -> sse.Events | None:
        """The events after the one named, or all of them. None if that was the last."""
        if not last_event_id:
            return self._read(0)
        seq = int(last_event_id) if last_event_id.isdecimal() and len(last_event_id) < 10 else -1
        if not 0 <= seq < len(self._events):
            raise RequestError("`Last-Event-ID` names no event of this stream", param="Last-Event-ID")
        return None if self.ended and seq == len(self._events) - 1 else self._read(seq + 1)

    async def _read(self, seq: int) -> sse.Events:
        self._readers += 1
        self._abandon.cancel()
        try:
            while seq < len(self._events) or not self.ended:
                if events := self._events[seq : seq + _EVENTS_PER_WRITE]:
                    seq += len(events)
                    yield b"".join(events)
                else:
                    await self._news.wait()
        finally:
            self._readers -= 1
            if not self._readers and not self.ended:
                self._abandon = self._await_reader()

    def _await_reader(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._unread_seconds, self.generation.cancel)


class Streams:
    """When room runs out, ended streams expire early. Only then is a stream refused or ended."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._streams: dict[str, Stream] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}  # of ended streams, oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._size = 0

    def start(self, id: str, generation: Generation) -> None:
        bounds = self._bounds
        if not self._make_room(
            lambda: len(self._streams) < bounds.streams and self._size < bounds.total_bytes
        ):
            raise RequestError("too many resumable streams are running", code="too_many_requests", status=429)
        self._streams[id] = stream = Stream(generation, bounds.unread_seconds)
        self._tasks.add(task := asyncio.create_task(self._record(id, stream)))
        task.add_done_callback(self._tasks.discard)

    def find(self, id: str) -> Stream:
        if id not in self._streams:
            raise RequestError("this stream has expired, or never was", code="stream_not_found", status=404)
        return self._streams[id]

    async def _record(self, id: str, stream: Stream) -> None:
        generation, bounds = stream.generation, self._bounds
        async with aclosing(generation.batches()) as batches:
            async for batch in batches:
                self._append(stream, list(map(sse.event, batch)))
                if stream.size > bounds.stream_bytes or not self._make_room(
                    lambda: self._size <= bounds.total_bytes
                ):
                    problem = "the stream's buffer is full; POST /v1/stream needs none"
                    generation.fail(RequestError(problem, code="stream_too_large"))
        self._append(stream, [sse.event(generation.error_frame())] if generation.error else [], last=True)
        self._expiries[id] = asyncio.get_running_loop().call_later(bounds.kept_seconds, self._expire, id)

    def _append(self, stream: Stream, events: list[bytes], *, last: bool = False) -> None:
        self._size += sum(map(len, events))
        stream.append(events, last=last)

    def _make_room(self, enough: Callable[[], bool]) -> bool:
        while self._expiries and not enough():
            self._expire(next(iter(self._expiries)))
        return enough()

    def _expire(self, id: str) -> None:
        self._expiries.pop(id).cancel()
        self._size -= self._streams.pop(id).size
