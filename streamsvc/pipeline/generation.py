"""An accepted request, from its job's start to its last frame."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Literal, Protocol

from streamsvc.backends.interface import Backend, Job, Output
from streamsvc.chat.parsing.parser import Parser
from streamsvc.chat.prompt.normalise import continued
from streamsvc.protocol import limits
from streamsvc.protocol.errors import RequestError, internal_error
from streamsvc.protocol.frames import Done, Error, FinishReason, Frame, Usage
from streamsvc.protocol.reply import Reply, fold
from streamsvc.protocol.request import Json, Request
from streamsvc.protocol.stored_turn import Past

log = logging.getLogger(__name__)

_Ending = Literal["stop", "length", "cancelled"] | RequestError
Shortcut = Callable[[list[Frame]], bool]  # sends frames there and then, and says if there is room for more


class Watcher(Protocol):
    def tokens_came(self) -> None: ...

    def finished(self, reason: FinishReason, usage: Usage, malformed_calls: int) -> None: ...

    def failed(self, code: str, usage: Usage | None) -> None: ...


class Traffic:
    """Where one pipeline's requests stand."""

    def __init__(self) -> None:
        self.encoding: set[object] = set()
        self.waiting: set[Generation] = set()  # for their first token
        self.running: set[Generation] = set()
        self.open: set[Generation] = set()  # those, and any whose last frames are still to be read

    @property
    def queued(self) -> int:
        return len(self.encoding) + len(self.waiting)


class Generation:
    """One accepted request. Ids are parsed as they arrive, and frames wait, merging, for their reader."""

    def __init__(
        self,
        id: str,
        request: Request,
        backend: Backend,
        job: Job,
        parser: Parser,
        traffic: Traffic,
        watcher: Watcher | None,
    ) -> None:
        self.id, self.request = id, request
        self.error: RequestError | None = None  # why the batches ended without `Done`
        self.on_reply: Callable[[Reply], None] | None = None  # called before `Done` is given
        self._backend, self._job, self._parser = backend, job, parser
        self._traffic, self._watcher = traffic, watcher
        self._abort: Callable[[], None] = lambda: None
        self._news = asyncio.Event()
        self._shortcut: Shortcut | None = None
        self._seq = self._unread = 0
        self._given: list[Frame] = []  # for `on_reply`
        self._latest = Output([])
        self._ending: _Ending | None = None

    async def batches(self, shortcut: Shortcut | None = None) -> AsyncGenerator[list[Frame], None]:
        """The frames that are ready, each time there are some. Closing it early aborts the job.

        While the reader waits here, deltas take the `shortcut`: waking a task costs as much as sending.
        """
        done = None
        try:
            self._start()
            while True:
                ending = self._ending
                self._news.clear()
                frames, self._unread = self._parser.take(), 0
                if isinstance(ending, RequestError):
                    self.error = ending
                elif ending:
                    frames += self._parser.finish(ending, self._latest.cached_tokens, self._latest.generated)
                    done = frames[-1]
                if frames:
                    yield self._noted(frames)
                if ending:
                    return
                self._shortcut = shortcut
                await self._news.wait()
                self._shortcut = None
        finally:
            self._close(done)

    async def reply(self) -> Reply:
        frames = [frame async for batch in self.batches() for frame in batch]
        if self.error:
            raise self.error
        return self._parser.reply(frames)

    def past(self, reply: Json) -> Past:
        """This turn, once it has ended. `reply` is the assistant's message."""
        request, ids_are_true = self.request, self._latest.generated is None
        *history, last = request.messages
        messages = [
            *history,
            *([continued(last, reply)] if request.continue_final_message else [last, reply]),
        ]
        ids = self._parser.whole_turn() if ids_are_true else []
        return Past(messages, request.tools, request.variables, ids)

    def error_frame(self) -> Error:
        assert self.error
        return Error(self.id, self._seq, self.error.code, self.error.message)

    def cancel(self) -> None:
        self._end("cancelled")

    def fail(self, error: RequestError) -> None:
        self._end(error)

    def _start(self) -> None:
        self._traffic.open.add(self)
        try:
            if self._ending is None:
                self._traffic.waiting.add(self)
                self._abort = self._backend.submit(self._job, self._receive)
        except RequestError as error:
            self._end(error)

    def _receive(self, output: Output | RequestError) -> None:
        if isinstance(output, RequestError):
            self._end(output)
            return
        if not self._latest.token_ids and self in self._traffic.waiting:
            self._traffic.waiting.remove(self)
            self._traffic.running.add(self)
        if self._watcher and output.token_ids:
            self._watcher.tokens_came()
        self._latest = output
        try:
            if output.logprobs:
                for id, scored in zip(output.token_ids, output.logprobs, strict=True):
                    self._parser.note_logprobs(scored)
                    self._parser.read([id])
            else:
                self._parser.read(output.token_ids)
        except Exception:  # a bug must end this request alone, not the backend's loop
            log.exception("the parser failed")
            self._end(internal_error())
        if output.finish or self._parser.finished:
            self._end(output.finish or "stop")
        elif self._shortcut is None:
            self._hold(output)
        elif (frames := self._parser.take()) and not self._shortcut(self._noted(frames)):
            self._shortcut = None

    def _noted(self, frames: list[Frame]) -> list[Frame]:
        self._seq += len(frames)
        if self.on_reply:
            self._given += frames
            if isinstance(frames[-1], Done):
                self.on_reply(fold(self._given))
        return frames

    def _hold(self, output: Output) -> None:
        if self._unread > limits.UNREAD_TOKENS:
            problem = f"the client fell more than {limits.UNREAD_TOKENS:,} tokens behind"
            self._end(RequestError(problem, code="slow_reader"))
        self._unread += len(output.token_ids) + sum(map(len, output.logprobs))
        self._news.set()

    def _end(self, ending: _Ending) -> None:
        self._ending = self._ending or ending
        self._traffic.waiting.discard(self)
        self._traffic.running.discard(self)
        self._abort()
        self._news.set()

    def _close(self, last: Frame | None) -> None:
        self._end(RequestError("the client has gone", code="disconnected"))
        self._traffic.open.discard(self)
        if self._watcher and isinstance(last, Done):
            self._watcher.finished(last.finish_reason, last.usage, self._parser.malformed_calls)
        elif self._watcher:
            code = self._ending.code if isinstance(self._ending, RequestError) else "disconnected"
            self._watcher.failed(code, self._parser.usage(self._latest.cached_tokens, self._latest.generated))
