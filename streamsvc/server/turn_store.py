"""Finished turns, held in memory for `previous_response_id`. As bytes, their size is known."""

import asyncio
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from streamsvc.pipeline.core import Pipeline
from streamsvc.pipeline.generation import Generation
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError
from streamsvc.protocol.request import checked
from streamsvc.protocol.stored_turn import Past
from streamsvc.server.monitor import Trace

_ENTRY_BYTES = 1000  # its id, timer and place in the dict


class _Kept(NamedTuple):
    data: bytes
    expiry: asyncio.TimerHandle | None


class Turns:
    """One connection's, or those that came by POST. `holders` is shared by all that have any."""

    def __init__(self, holders: set["Turns"], most_bytes: int, seconds: float | None = None) -> None:
        self._holders, self._most_bytes, self._seconds = holders, most_bytes, seconds
        self._kept: dict[str, _Kept] = {}  # oldest first
        self._size = 0

    def find(self, id: str | None) -> Past | None:
        if id is None:
            return None
        if id not in self._kept:
            problem = f"the response {id[:100]!r} is not held here; send the whole conversation instead"
            raise RequestError(problem, code="previous_response_not_found", param="previous_response_id")
        return msgspec.json.decode(self._kept[id].data, type=Past)

    def keep(self, id: str, past: Past) -> None:
        self.drop(id)
        expiry = (
            asyncio.get_running_loop().call_later(self._seconds, self.drop, id) if self._seconds else None
        )
        self._kept[id] = kept = _Kept(msgspec.json.encode(past), expiry)
        self._size += len(kept.data) + _ENTRY_BYTES
        self._holders.add(self)
        while self._size > self._most_bytes:
            self._drop_oldest()
        while sum(turns._size for turns in self._holders) > limits.TURN_BYTES:
            max(self._holders, key=lambda turns: turns._size)._drop_oldest()

    def drop(self, id: str) -> None:
        if kept := self._kept.pop(id, None):
            self._size -= len(kept.data) + _ENTRY_BYTES
            if kept.expiry:
                kept.expiry.cancel()
        if not self._kept:
            self._holders.discard(self)

    def clear(self) -> None:
        while self._kept:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.drop(next(iter(self._kept)))


class _Chaining(Struct):
    store: bool | None = None
    previous_response_id: str | None = None


async def accept_chained(pipeline: Pipeline, turns: Turns, body: Any, id: str, trace: Trace) -> Generation:
    """A request for frames, which may go on from an earlier one, and may be held for a later."""
    if not isinstance(body, dict):
        return await pipeline.accept(body, id, trace)
    chaining = checked({name: body.pop(name, None) for name in _Chaining.__struct_fields__}, _Chaining)
    if (past := turns.find(chaining.previous_response_id)) and isinstance(body.get("messages"), list):
        body["messages"] = past.inherited + body["messages"]
    generation = await pipeline.accept(body, id, trace, past)
    if chaining.store:
        generation.on_reply = lambda reply: turns.keep(id, generation.past(reply.message))
    return generation
