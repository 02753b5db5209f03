"""The `Backend` that relays jobs to an upstream engine, and keeps watch on it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from streamsvc.backends.interface import Job, Output, Receiver
from streamsvc.backends.upstream import UpstreamOptions
from streamsvc.backends.upstream.dialect import Dialect
from streamsvc.backends.upstream.handshake import handshake
from streamsvc.backends.upstream.link import Link, UpstreamError, failure, unavailable
from streamsvc.protocol.constraint import TokenTable
from streamsvc.protocol.errors import LoadError, RequestError, shutting_down

log = logging.getLogger(__name__)

RETRY_PAUSES = (0.0, 0.25, 1.0)  # the first is for a pooled connection that had just been closed
WATCH_SECONDS = 1.0
_PROBE_SECONDS = 10.0


class Upstream:
    max_model_len: int
    stats = None  # the engine has metrics of its own
    _dialect: Dialect

    def __init__(self, link: Link, options: UpstreamOptions, table: TokenTable, window: int | None) -> None:
        self._link, self._options, self._table, self._asked_window = link, options, table, window
        self.vocab_size = len(table.pieces)
        self.fault: RequestError | None = None
        self._relays: dict[asyncio.Task[None], Receiver] = {}

    def check(self, job: Job) -> None:
        if job.constraint and job.constraint.cutoff:
            raise self._dialect.refusal("`thinking_budget`", param="thinking_budget")
        self._dialect.body(job)

    def submit(self, job: Job, receive: Receiver) -> Callable[[], None]:
        task = asyncio.create_task(self._relay(job, receive))
        self._relays[task] = receive
        task.add_done_callback(self._relays.pop)

        def abort() -> None:
            task.cancel()  # which hangs up, and every engine takes that for an abort

        return abort

    async def connect(self) -> None:
        dialect, window = await handshake(self._link, self._options.kind, self._table)
        if (asked := self._asked_window) and window and asked > window:
            raise failure(f"has a window of {window}, which is less than --max-model-len")
        if not (window := asked or window):
            raise failure("doesn't tell its window; give it with --max-model-len")
        self._dialect, self.max_model_len = dialect, window
        log.info("The engine is %s at %s", dialect.name, self._options.root)

    async def watch(self) -> None:
        """An engine that comes back is checked again, since it may have loaded another model."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            began = time.monotonic()
            try:
                await self._link.probe(self._dialect.health_path, _PROBE_SECONDS)
                if self.fault:
                    await self.connect()
                    self.fault = None
            except UpstreamError as error:
                if self._link.last_heard > began and error.code == "upstream_timeout":
                    continue  # it is streaming, and only too busy to answer
                if not self.fault or self.fault.message != error.message:
                    log.warning("Not ready: %s", _with_cause(error))
                self.fault = RequestError(error.message, code="upstream_unavailable", status=503)

    async def close(self) -> None:
        for task, receive in list(self._relays.items()):
            if not (task.done() or task.cancelling()):
                task.cancel()
                receive(shutting_down())
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, job: Job, receive: Receiver) -> None:
        begun, pauses = False, iter(RETRY_PAUSES)

        def forward(output: Output) -> None:
            nonlocal begun
            begun = True
            receive(output)

        while True:
            try:
                return receive(await self._attempt(job, forward))
            except UpstreamError as error:
                if begun or not error.transient or (pause := next(pauses, None)) is None:
                    return receive(error)
            except RequestError as error:  # the engine came back with other settings
                return receive(error)
            await asyncio.sleep(pause)

    async def _attempt(self, job: Job, forward: Callable[[Output], None]) -> Output:
        """Forward all but the last output, which is returned."""
        dialect, output = self._dialect, Output([])
        read = dialect.reader(job)
        async with aclosing(self._link.events(dialect.generate_path, dialect.body(job))) as batches:
            async for batch in batches:
                try:
                    for data in batch:
                        if data != b"[DONE]":
                            read(data, output)
                        if output.finish and not dialect.ends_with_done:
                            return _checked(output, job)
                except ValueError as error:
                    raise failure(f"sent an event that can't be read: {error}") from None
                finally:  # the tokens before an error are good
                    if output.token_ids and not output.finish:
                        forward(_checked(output, job))
                        output = Output([], None, output.cached_tokens, [], output.generated)
        if not output.finish:
            raise unavailable("ended the stream without finishing it")
        return _checked(output, job)


def _checked(output: Output, job: Job) -> Output:
    if job.top_logprobs is not None and len(output.logprobs) != len(output.token_ids):
        raise failure("sent tokens without their logprobs")
    return output


def _with_cause(error: UpstreamError) -> str:
    return f"{error} ({error.__cause__})" if error.__cause__ else error.message


@asynccontextmanager
async def open_upstream(
    options: UpstreamOptions, table: TokenTable, max_model_len: int | None
) -> AsyncIterator[Upstream]:
    async with aclosing(Link(options)) as link:
        upstream = Upstream(link, options, table, max_model_len)
        await _first_contact(upstream, options)
        watching = asyncio.create_task(upstream.watch())
        try:
            yield upstream
        finally:
            watching.cancel()
            await upstream.close()
            with suppress(asyncio.CancelledError):
                await watching


async def _first_contact(upstream: Upstream, options: UpstreamOptions) -> None:
    """An engine that says it is loading is waited for. One that says nothing may be a wrong address."""
    deadline, told = time.monotonic() + options.timeout, False
    while True:
        try:
            return await upstream.connect()
        except UpstreamError as error:
            if not error.transient or error.__cause__ or time.monotonic() > deadline:
                raise LoadError(f"can't use {options.root}: {_with_cause(error)}") from None
            if not told:
                log.info("Waiting: %s", error)
            told = True
        await asyncio.sleep(WATCH_SECONDS)
