"""Puts a bounded load on a server, and keeps a transcript of every request."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import msgspec
from msgspec import Struct

from loadtest.drivers import Driver
from loadtest.transcript import Fault, Transcript
from loadtest.workloads import Conversation, Workload, opening
from streamsvc.protocol.request import Json

_PULSE_SECONDS = 0.05


class Load(Struct, frozen=True):
    """A closed loop of `streams`, or else an open one in which `rate` conversations arrive a second."""

    conversations: int
    streams: int | None = None
    rate: float | None = None
    seconds: float = 120  # no request starts after this
    timeout: float = 120  # of a request

    def __str__(self) -> str:
        return f"{self.rate:g} a second" if self.rate else f"{self.streams} stream{'s' * (self.streams != 1)}"


class Observed(NamedTuple):
    transcripts: list[Transcript]
    seconds: float
    own_cpu: float  # the generator's, as a share of one core
    own_lag: float  # the 95th percentile of how late its timers were


class Generator:
    """`on_request` is told of each one that ends."""

    def __init__(self, send: Driver, workload: Workload, on_request: Callable[[Transcript], None]) -> None:
        self._send, self._workload, self._on_request = send, workload, on_request
        self._template_tokens = 0

    async def calibrate(self, timeout: float) -> str | None:  # noqa: ASYNC109
        """Learn how many tokens the template adds to a prompt. Say what is wrong, if that fails."""
        probe = Transcript(time.perf_counter())
        body = self._workload.fields | {"messages": opening("one", "two"), "max_tokens": 1}
        details = await self.request(body, probe, timeout)
        self._template_tokens = probe.prompt_tokens - 2
        return probe.error and f"{probe.error}: {details}".removesuffix(": ")

    async def run(self, load: Load, seed: str) -> Observed:
        transcripts: list[Transcript] = []
        start, cpu, lags = time.perf_counter(), time.process_time(), [0.0]
        talks = (
            self._workload.conversation(seed, n, self._template_tokens) for n in range(load.conversations)
        )

        async def converse(talk: Conversation, due: float) -> None:
            with suppress(StopIteration):
                body = next(talk)
                while due < start + load.seconds:
                    transcripts.append(transcript := Transcript(due))
                    await self.request(body, transcript, load.timeout)
                    self._on_request(transcript)
                    if transcript.error:
                        return
                    body, due = talk.send(transcript.answer), time.perf_counter()

        async def keep_busy() -> None:
            for talk in talks:
                if (now := time.perf_counter()) >= start + load.seconds:
                    return
                await converse(talk, now)

        pulse = asyncio.create_task(_note_lags(lags))
        async with asyncio.TaskGroup() as group:
            for _ in range(load.streams or 0):
                group.create_task(keep_busy())
            for offset, talk in zip(arrivals(load, seed), talks, strict=False):
                await asyncio.sleep(start + offset - time.perf_counter())
                group.create_task(converse(talk, start + offset))
        pulse.cancel()
        seconds = time.perf_counter() - start
        return Observed(
            transcripts, seconds, (time.process_time() - cpu) / seconds, sorted(lags)[len(lags) * 95 // 100]
        )

    async def request(self, body: Json, transcript: Transcript, timeout: float) -> str:  # noqa: ASYNC109
        """A failure's kind goes in the transcript, and its details are returned."""
        try:
            async with asyncio.timeout(timeout):
                await self._send(body, transcript)
            if transcript.end is None:
                raise Fault("no ending")
        except Fault as fault:
            transcript.error = str(fault)
            return "".join(getattr(fault, "__notes__", ()))
        except TimeoutError:
            transcript.error = "timeout"
        except aiohttp.ClientResponseError as error:
            transcript.error = f"HTTP {error.status}"
        except (aiohttp.ClientError, OSError) as error:
            transcript.error = "connection"
            return str(error)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
            transcript.error = "malformed output"
            return repr(error)
        return ""


def arrivals(load: Load, seed: str) -> Iterator[float]:
    """A Poisson process, in seconds from the start."""
    rng, offset = random.Random(f"{seed}/arrivals"), 0.0
    while load.rate and offset < load.seconds:
        yield offset
        offset += rng.expovariate(load.rate)


async def _note_lags(lags: list[float]) -> None:
    while True:
        due = time.perf_counter() + _PULSE_SECONDS
        await asyncio.sleep(_PULSE_SECONDS)
        lags.append(time.perf_counter() - due)
