"""Turns a `GrammarSpec` into a constraint that an engine can safely follow, or refuses it.

A grammar's cost can't be told from its size. So each gets a short try first. One that runs out of time
starts again in a queue that allows more. So a quick grammar waits only for others' short tries.
"""

import asyncio
import logging
import pickle
from collections import OrderedDict
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

import msgspec

from streamsvc.chat.codec import Codec
from streamsvc.chat.grammar.requirements import GrammarSpec
from streamsvc.pipeline.grammar_sandbox.fork_server import ForkServer
from streamsvc.pipeline.grammar_sandbox.trial import Bug, Outcome, OutOfTime, Refused, refusal
from streamsvc.protocol import limits
from streamsvc.protocol.constraint import Constraint
from streamsvc.protocol.errors import RequestError

log = logging.getLogger(__name__)

_CACHE_BYTES = 16 * 2**20
_CACHE_ENTRIES = 4096

_decode_outcome = msgspec.msgpack.Decoder(Outcome).decode


class PackedSpec(NamedTuple):
    """A spec that is ready to send. Packing a large one takes a while, so do it off the event loop."""

    spec: GrammarSpec
    data: bytes
    digest: bytes

    @classmethod
    def of(cls, spec: GrammarSpec) -> "PackedSpec":
        data = pickle.dumps(spec)
        return cls(spec, data, sha256(data).digest())


class _OutcomeCache:
    """An agent sends the same tools every turn. The least recently used outcome is dropped first."""

    def __init__(self) -> None:
        self._encoded: OrderedDict[bytes, bytes] = OrderedDict()  # by the spec's digest
        self._size = 0

    def get(self, digest: bytes) -> Outcome | None:
        if digest not in self._encoded:
            return None
        self._encoded.move_to_end(digest)
        outcome: Outcome = _decode_outcome(self._encoded[digest])
        return outcome

    def add(self, digest: bytes, outcome: Outcome) -> None:
        self._size -= len(self._encoded.pop(digest, b""))
        self._encoded[digest] = msgspec.msgpack.encode(outcome)
        self._size += len(self._encoded[digest])
        while self._size > _CACHE_BYTES or len(self._encoded) > _CACHE_ENTRIES:
            _, dropped = self._encoded.popitem(last=False)
            self._size -= len(dropped)


class _Queue(NamedTuple):
    cpu_seconds: float  # for each grammar
    slots: asyncio.Semaphore


class GrammarSandbox:
    def __init__(self, codec: Codec) -> None:
        self._fork_server = ForkServer(codec.grammar_compiler, codec.token_table())
        self._cache = _OutcomeCache()
        self._queues = [
            _Queue(0.25, asyncio.Semaphore(8)),
            _Queue(2.0, asyncio.Semaphore(2)),
            _Queue(limits.GRAMMAR_SECONDS, asyncio.Semaphore(1)),
        ]

    async def compile(self, packed: PackedSpec) -> Constraint:
        """Raises `RequestError` for what can't be enforced. Cancelling this stops the work."""
        for queue in self._queues:
            outcome = await self._try(packed, queue)
            if not isinstance(outcome, OutOfTime):
                break
        if isinstance(outcome, OutOfTime):
            outcome = refusal(packed.spec, f"compiling them takes more than {limits.GRAMMAR_SECONDS:g} s")

        if isinstance(outcome, Bug):
            raise RuntimeError(f"compiling a grammar failed:\n{outcome.traceback}")
        if isinstance(outcome, Refused):
            raise RequestError(outcome.message, code=outcome.code, param=outcome.param)
        return outcome.constraint

    def close(self) -> None:
        self._fork_server.close()

    async def _try(self, packed: PackedSpec, queue: _Queue) -> Outcome:
        if known := self._known_outcome(packed, queue):
            return known
        async with queue.slots:
            if known := self._known_outcome(packed, queue):  # a request with the same spec has gone before
                return known
            answer = await self._ask_new_process(packed.data, queue.cpu_seconds)
        try:
            outcome: Outcome = _decode_outcome(answer)
        except msgspec.DecodeError:  # not cached, since something else may have killed the process
            log.warning("The process that compiled one request's grammar crashed; the request is refused")
            return refusal(packed.spec, "they are nested too deeply, or take too much memory to compile")
        if not isinstance(outcome, Bug) and not self._known_outcome(packed, queue):
            self._cache.add(packed.digest, outcome)
        return outcome

    def _known_outcome(self, packed: PackedSpec, queue: _Queue) -> Outcome | None:
        outcome = self._cache.get(packed.digest)
        had_less_time = isinstance(outcome, OutOfTime) and outcome.cpu_seconds < queue.cpu_seconds
        return None if had_less_time else outcome

    async def _ask_new_process(self, data: bytes, cpu_seconds: float) -> bytes:
        """All that the process wrote before it ended."""
        connection = await asyncio.to_thread(self._fork_server.fork, cpu_seconds)
        reader, writer = await asyncio.open_connection(sock=connection)
        try:
            writer.write(data)
            with suppress(ConnectionError):
                return await reader.read()
            return b""
        finally:
            writer.transport.abort()
