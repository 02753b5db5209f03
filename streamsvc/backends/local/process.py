"""One process of our engine. It is apart from the front end, so the event loop never waits for a step."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec

from streamsvc.backends.interface import Job, Output, Receiver, Stats
from streamsvc.backends.local.messages import (
    HEARTBEAT_SECONDS,
    Abort,
    Command,
    EngineOptions,
    Failed,
    Learn,
    Progress,
    Ready,
    StepOutputs,
    Submit,
    pack,
    unpack_events,
)
from streamsvc.protocol.constraint import TokenTable
from streamsvc.protocol.errors import LoadError, RequestError, shutting_down

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for torch's tensors: the CPU streams its weights faster
    # torch's idle OpenMP threads spin for milliseconds by default, which is ruinous when two share a core.
    "GOMP_SPINCOUNT": "10000",
    "TRITON_DEFAULT_FP_FUSION": "1",  # fused multiply-adds, whichever default a Triton release has
}


class EngineProcess:
    max_model_len: int
    vocab_size: int

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._ids = count()
        self._receivers: dict[int, Receiver] = {}
        self._ready = asyncio.Event()
        self._ending = _failure("the engine process has stopped")
        self._silence = 0.0
        self.stats, self.has_finished_a_job = Stats(), False
        self.stopped = asyncio.create_task(self._listen(reader))

    async def ready(self, table: TokenTable) -> None:
        self._send(Learn(table))
        await self._ready.wait()
        if self.stopped.done():
            raise LoadError(self._ending.message)

    async def watch(self, patience: float) -> str:
        """Wait until the process stops or hangs, and say which."""
        self._silence = 0.0
        while not (await asyncio.wait([self.stopped], timeout=HEARTBEAT_SECONDS))[0]:
            self._silence += HEARTBEAT_SECONDS  # not by the clock, which runs on while we are suspended
            if self._silence > patience:
                await self.close(_failure(f"the engine hung for {patience:g} s; see --engine-timeout"))
        return self._ending.message

    def submit(self, job: Job, receive: Receiver) -> Callable[[], None]:
        id = next(self._ids)
        self._receivers[id] = receive
        self._send(Submit(id, job))

        def abort() -> None:
            if self._receivers.pop(id, None):
                self._send(Abort(id))

        return abort

    async def close(self, ending: RequestError) -> None:
        self._ending = ending
        self._writer.transport.abort()
        await self.stopped

    def _send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(pack(command))

    def _deliver(self, id: int, output: Output | str) -> None:
        last = isinstance(output, str) or output.finish is not None
        self.has_finished_a_job |= last
        if receive := (self._receivers.pop if last else self._receivers.get)(id, None):
            receive(_grammar_failure(output) if isinstance(output, str) else output)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        received = bytearray()
        with suppress(ConnectionError):
            while data := await reader.read(2**24):
                received += data
                self._silence = 0.0
                for event in unpack_events(received):
                    match event:
                        case StepOutputs(outputs, stats):
                            self.stats = stats
                            for id, output in outputs.items():
                                self._deliver(id, output)
                        case Progress(text, warning, unfinished):
                            level = logging.WARNING if warning else logging.INFO
                            log.log(level, "%s", text, extra={"unfinished": unfinished})
                        case Ready(max_model_len, vocab_size):
                            self.max_model_len, self.vocab_size = max_model_len, vocab_size
                            self._ready.set()
                        case Failed(message):
                            self._ending = _failure(message)
        self._ready.set()
        while self._receivers:
            self._receivers.popitem()[1](self._ending)


def _failure(reason: str) -> RequestError:
    return RequestError(reason, code="engine_failed", status=500)


def _grammar_failure(reason: str) -> RequestError:
    return RequestError(f"the schema could not be followed: {reason}", code="unsupported_schema")


def _command(module: str, folder: Path, options: EngineOptions) -> list[str]:
    arguments = [str(folder), msgspec.json.encode(options).decode()]
    return [sys.executable, "-P", "-m", f"streamsvc.engine.{module}", *arguments]


def _environment() -> dict[str, str]:
    """With our own module path, both processes run the same code."""
    return {**_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def check_before_download(folder: Path, options: EngineOptions) -> None:
    """Raise `LoadError` if the model's small files show that the engine can't run it. It takes seconds."""
    command = _command("preflight", folder, options)
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=_environment(), text=True
    )
    if reason := result.stdout.strip():
        raise LoadError(reason)


@asynccontextmanager
async def start_engine(folder: Path, options: EngineOptions) -> AsyncIterator[EngineProcess]:
    """Spawn the engine, which loads in the background: await its `ready`."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(  # noqa: ASYNC220 (it returns at once)
            [*_command("worker", folder, options), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=_environment(),
            start_new_session=True,  # Ctrl-C is for the front end, which ends its requests first
        )
    try:
        reader, writer = await asyncio.open_connection(sock=ours)
        engine = EngineProcess(reader, writer)
        try:
            yield engine
        finally:
            await engine.close(shutting_down())
    finally:
        process.kill()  # it holds nothing that needs saving
        while process.poll() is None:  # noqa: ASYNC110 (no thread can wait for us in `atexit`)
            await asyncio.sleep(0.01)
