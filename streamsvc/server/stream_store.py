"""Holds resumable streams, which outlive their connections.

Each keeps all of its events, already encoded for SSE, so that a reader can start after any of them.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from streamsvc.pipeline.generation import Generation
from streamsvc.protocol.errors import RequestError
from streamsvc.server.transport.request_memory import Reservation

EventBatches = AsyncGenerator[list[bytes], None]

_EVENTS_PER_WRITE = 512  # a reader that stalls holds this many in its socket's buffer, not the whole stream
_MAX_EVENT_ID_DIGITS = 9


@dataclass(frozen=True)
class StreamLimits:
    streams: int = 4096
    stream_bytes: int = 32 * 2**20
    total_bytes: int = 256 * 2**20
    unread_seconds: float = 30  # after this long with no reader, a stream is cancelled
    kept_seconds: float = 300  # how long an ended stream can still be read


class ResumableStream:
    def __init__(self, generation: Generation, unread_seconds: float) -> None:
        self._generation: Generation | None = generation  # dropped at the end, with its request's memory
        self.size = 0  # in bytes
        self._unread_seconds = unread_seconds
        self._events: list[bytes] = []  # an event's index is its frame's `seq`
        self._ended = False
        self._changed = asyncio.Event()
        self._readers = 0
        self._unread_timer = self._start_unread_timer()

    def append(self, events: list[bytes]) -> int:
        """Returns the number of bytes added."""
        added = sum(map(len, events))
        self._events += events
        self.size += added
        self._wake_readers()
        return added

    def end(self) -> None:
        self._ended = True
        self._generation = None
        self._unread_timer.cancel()
        self._wake_readers()

    def cancel(self) -> None:
        if self._generation:
            self._generation.cancel()

    def read_after(self, last_event_id: str) -> AsyncGenerator[bytes, None] | None:
        """The events after the one named, or all of them if none is. None if the named one was the last."""
        if not last_event_id:
            return self._read_from(0)
        is_number = last_event_id.isdecimal() and len(last_event_id) <= _MAX_EVENT_ID_DIGITS
        if not is_number or int(last_event_id) >= len(self._events):
            raise RequestError("`Last-Event-ID` names no event of this stream", param="Last-Event-ID")
        first = int(last_event_id) + 1
        if self._ended and first == len(self._events):
            return None
        return self._read_from(first)

    async def _read_from(self, index: int) -> AsyncGenerator[bytes, None]:
        self._readers += 1
        self._unread_timer.cancel()
        try:
            while index < len(self._events) or not self._ended:
                if events := self._events[index : index + _EVENTS_PER_WRITE]:
                    index += len(events)
                    yield b"".join(events)
                else:
                    await self._changed.wait()
        finally:
            self._readers -= 1
            if not self._readers and not self._ended:
                self._unread_timer = self._start_unread_timer()

    def _wake_readers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _start_unread_timer(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._unread_seconds, self.cancel)


class StreamStore:
    """When room runs out, ended streams expire early. Only then is a stream refused or ended."""

    def __init__(self, limits: StreamLimits) -> None:
        self._limits = limits
        self._streams: dict[str, ResumableStream] = {}
        self._expiry_timers: dict[str, asyncio.TimerHandle] = {}  # of ended streams, oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._total_bytes = 0

    def __len__(self) -> int:
        return len(self._streams)

    def start(self, generation: Generation, batches: EventBatches, memory: Reservation) -> None:
        """Record `batches`, which are the events of `generation`, under that generation's id."""
        if not self._make_room(self._has_room_for_a_stream):
            raise RequestError("too many resumable streams are running", code="too_many_requests", status=429)
        stream = ResumableStream(generation, self._limits.unread_seconds)
        self._streams[generation.id] = stream
        task = asyncio.create_task(self._record(stream, generation, batches, memory.hand_over()))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def find(self, id: str) -> ResumableStream:
        if id not in self._streams:
            raise RequestError("this stream has expired, or never was", code="stream_not_found", status=404)
        return self._streams[id]

    async def _record(
        self, stream: ResumableStream, generation: Generation, batches: EventBatches, memory: Reservation
    ) -> None:
        async with aclosing(batches):
            async for events in batches:
                self._total_bytes += stream.append(events)
                if stream.size > self._limits.stream_bytes or not self._make_room(self._is_within_total):
                    problem = "the stream's buffer is full; POST /v1/stream needs none"
                    generation.fail(RequestError(problem, code="stream_too_large"))
        stream.end()
        memory.release()
        id = generation.id
        loop = asyncio.get_running_loop()
        self._expiry_timers[id] = loop.call_later(self._limits.kept_seconds, self._expire, id)

    def _has_room_for_a_stream(self) -> bool:
        return len(self) < self._limits.streams and self._total_bytes < self._limits.total_bytes

    def _is_within_total(self) -> bool:
        return self._total_bytes <= self._limits.total_bytes

    def _make_room(self, is_enough: Callable[[], bool]) -> bool:
        """Expire ended streams, oldest first, until there is enough room. Returns whether there is."""
        while self._expiry_timers and not is_enough():
            self._expire(next(iter(self._expiry_timers)))
        return is_enough()

    def _expire(self, id: str) -> None:
        self._expiry_timers.pop(id).cancel()
        self._total_bytes -= self._streams.pop(id).size
