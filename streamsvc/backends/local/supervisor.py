"""The `Backend` of our own engine: a process, and another whenever that dies or hangs."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from streamsvc.backends.interface import Job, Receiver, Stats
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.backends.local.process import EngineProcess, start_engine
from streamsvc.protocol.constraint import TokenTable
from streamsvc.protocol.errors import LoadError, RequestError

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0
_PATIENCE = 10  # a restart may take this many times as long as the first start, and the timeout besides


class Supervisor:
    max_model_len: int
    vocab_size: int
    _engine: EngineProcess

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self._folder, self._options = folder, options
        self._past = Stats()  # the counts of processes that are gone
        loop = asyncio.get_running_loop()
        self._table: asyncio.Future[TokenTable] = loop.create_future()
        self._first_start: asyncio.Future[float] = loop.create_future()  # how long it took

    @property
    def fault(self) -> RequestError | None:
        if not self._engine.stopped.done():
            return None
        return RequestError("the engine has stopped, and is restarting", code="not_ready", status=503)

    @property
    def stats(self) -> Stats:
        now = Stats() if self._engine.stopped.done() else self._engine.stats
        return Stats(now.cache_use, self._past.preemptions + now.preemptions, self._past.restarts)

    async def ready(self, table: TokenTable) -> None:
        self._table.set_result(table)
        await self._first_start

    def check(self, job: Job) -> None:
        """It runs any."""

    def submit(self, job: Job, receive: Receiver) -> Callable[[], None]:
        if fault := self.fault:
            raise fault
        return self._engine.submit(job, receive)

    async def run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            try:
                if await self._one_life():
                    pause = FIRST_PAUSE
            except (LoadError, OSError) as error:
                if not self._first_start.done():
                    return self._first_start.set_exception(error)
                log.error("The engine did not start again: %s", str(error) or "it took too long")
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)

    async def _one_life(self) -> bool:
        """Whether the process got as far as finishing a job."""
        began, first = time.monotonic(), self._first_start
        patience = first.result() * _PATIENCE + self._options.engine_timeout if first.done() else None
        async with start_engine(self._folder, self._options) as engine:
            await asyncio.wait_for(engine.ready(await self._table), patience)
            self._engine = engine
            self.max_model_len, self.vocab_size = engine.max_model_len, engine.vocab_size
            self._options = replace(self._options, max_model_len=engine.max_model_len)  # clients know it now
            if first.done():
                log.warning("The engine is back")
            else:
                first.set_result(time.monotonic() - began)
            log.error("Restarting, since %s", await engine.watch(self._options.engine_timeout))
            self._past = Stats(0, self._past.preemptions + engine.stats.preemptions, self._past.restarts + 1)
        return engine.has_finished_a_job


@asynccontextmanager
async def supervise(folder: Path, options: EngineOptions) -> AsyncIterator[Supervisor]:
    """The engine loads in the background: await its `ready`."""
    supervisor = Supervisor(folder, options)
    running = asyncio.create_task(supervisor.run())
    try:
        yield supervisor
    finally:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
