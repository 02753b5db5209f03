"""Bounds the memory that all large requests take together, from their first byte until they end."""

from typing import Self

from streamsvc.heap import release_free_memory_soon
from streamsvc.protocol.errors import RequestError

# Requests up to this size are never counted or refused. The limits on connections and the queue bound them.
SMALL_REQUEST_BYTES = 2**16


class RequestMemory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


class Reservation:
    """One request's share. It starts empty, and is released at the end of a `with` block."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self.size = 0

    def resize(self, size: int) -> None:
        """It grows only if another `size` bytes stay free. So when room is short, the largest are refused."""
        used_by_others = self._memory.used - self.size
        if size > max(self.size, SMALL_REQUEST_BYTES) and used_by_others + 2 * size > self._memory.limit:
            problem = f"the server has no room now: large requests share {self._memory.limit:,} bytes"
            raise RequestError(problem, code="too_many_requests", status=429)
        self.record(size)

    def record(self, size: int) -> None:
        """Like `resize`, for memory that is already taken, and so can't be refused."""
        if size <= SMALL_REQUEST_BYTES:
            size = 0
        if size < self.size:
            release_free_memory_soon()
        self._memory.used += size - self.size
        self.size = size

    def hand_over(self) -> "Reservation":
        """Move the share to a new reservation, for a request that outlives this one's block."""
        successor = Reservation(self._memory)
        successor.size = self.size
        self.size = 0
        return successor

    def release(self) -> None:
        self.record(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
