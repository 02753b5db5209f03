"""Turns a `GrammarSpec` into a constraint that an engine can safely follow, or refuses it.

A grammar's cost can't be told from its size. So each gets a short try first, beside a few others. One that
runs out of time there starts again with the full limit, and those take turns. However many slow grammars
are waiting for that, a quick one passes them.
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
from streamsvc.pipeline.grammar_sandbox.trial import Bug, Outcome, OutOfTime, Passed, Refused, refusal
from streamsvc.protocol import limits
from streamsvc.protocol.constraint import Constraint
from streamsvc.protocol.errors import RequestError

log = logging.getLogger(__name__)

_SHORT_TRY_SECONDS = 1.0  # of CPU time
_SHORT_TRIES_AT_ONCE = 4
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
        if digest in self._encoded:
            return
        self._encoded[digest] = msgspec.msgpack.encode(outcome)
        self._size += len(self._encoded[digest])
        while self._size > _CACHE_BYTES or len(self._encoded) > _CACHE_ENTRIES:
            _, dropped = self._encoded.popitem(last=False)
            self._size -= len(dropped)


class GrammarSandbox:
    def __init__(self, codec: Codec) -> None:
        self._fork_server = ForkServer(codec.grammar_compiler, codec.token_table())
        self._cache = _OutcomeCache()
        self._short_tries = asyncio.Semaphore(_SHORT_TRIES_AT_ONCE)
        self._long_tries = asyncio.Semaphore(1)

    async def compile(self, packed: PackedSpec) -> Constraint:
        """Raises `RequestError` for what can't be enforced. Cancelling this stops the work."""
        outcome = self._cache.get(packed.digest)
        if outcome is None:
            outcome = await self._try(packed, self._short_tries, _SHORT_TRY_SECONDS)
        if isinstance(outcome, OutOfTime):
            outcome = await self._try(packed, self._long_tries, limits.GRAMMAR_SECONDS)
        if isinstance(outcome, OutOfTime):
            outcome = refusal(packed.spec, f"compiling them takes more than {limits.GRAMMAR_SECONDS:g} s")
            self._cache.add(packed.digest, outcome)

        if isinstance(outcome, Bug):
            raise RuntimeError(f"compiling a grammar failed:\n{outcome.traceback}")
        if isinstance(outcome, Refused):
            raise RequestError(outcome.message, code=outcome.code, param=outcome.param)
        return outcome.constraint

    def close(self) -> None:
        self._fork_server.close()

    async def _try(self, packed: PackedSpec, turns: asyncio.Semaphore, cpu_seconds: float) -> Outcome:
        async with turns:
            outcome = self._cache.get(packed.digest)  # a request with the same spec may have gone before
            if outcome is not None:
                return outcome
            answer = await self._ask_new_process(packed.data, cpu_seconds)
        try:
            outcome = _decode_outcome(answer)
        except msgspec.DecodeError:  # not cached, since something else may have killed the process
            log.warning("The process that compiled one request's grammar crashed; the request is refused")
            return refusal(packed.spec, "they are nested too deeply, or take too much memory to compile")
        assert outcome is not None
        if isinstance(outcome, Passed | Refused):
            self._cache.add(packed.digest, outcome)
        return outcome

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
