"""Puts twice the load that a server can take on it, beside clients that cancel, stall and hang up.

Every few seconds it also sends requests that are costly, or that crash a grammar's compiler.

On a CPU a seeded reply is the same under any load, so each stream is compared with a text that was learnt
beforehand. Afterwards the server must have released everything, and its memory must not have grown.
"""

import asyncio
import random
import time
from collections import Counter
from itertools import cycle
from typing import Literal, get_args

from loadtest.faults import costly_requests
from loadtest.faults.bad_clients import (
    CANCELLABLE_ROUTES,
    HUNG_UP,
    Behaviour,
    RouteName,
    StreamingClient,
    send_half,
)
from loadtest.faults.findings import Findings
from loadtest.servers import Server
from loadtest.transcript import Transcript
from loadtest.workloads import Workload
from streamsvc.protocol.request import Json

_PROMPTS = 48
_STREAMS = 12  # of the closed loop that measures capacity
_CLIENT_TIMEOUT_SECONDS = 120

_ClientKind = Behaviour | Literal["sends half"]

# Clients arrive at three times the server's capacity. Two thirds read to the end, if some after a stall.
_OVERLOAD_FACTOR = 3
_CLIENT_WEIGHTS: dict[_ClientKind, int] = {
    "reads": 10,
    "stalls": 2,
    "cancels": 2,
    "hangs up": 3,
    "sends half": 1,
}

_MEMORY_SAMPLE_SECONDS = 1.0
_MAX_MEMORY_GROWTH = 1.2  # from the start, to a while after the load
_SETTLING_SECONDS = 10

_COSTLY_PAUSE_SECONDS = 3
_COSTLY_BURSTS = (1, 1, 2, 6)  # how many of one kind are sent at once

# The metrics that must return to their idle values.
_RESOURCE_METRICS = (
    "kv_cache_usage_perc",
    "num_requests_running",
    "num_requests_waiting",
    "tasks",
    "connections",
    "process_open_fds",
)


class _SoakClients:
    """Sends the requests, and counts how they end."""

    def __init__(self, server: Server, seed: int) -> None:
        self.outcomes = Counter[str]()  # the endings that are allowed
        self.faults = Counter[str]()  # those that are not
        self._address = server.address
        self._rng = random.Random(seed)
        workload = Workload("mixed", prompt_tokens=64, output_tokens=32)
        self._bodies = [
            next(workload.conversation(str(seed), index, template_tokens=0))
            | {"temperature": 1, "seed": index}
            for index in range(_PROMPTS)
        ]
        self._expected_texts: dict[int, str] = {}  # by the body's index

    async def measure_capacity(self) -> float:
        """Requests a second, in a closed loop."""
        await self._send_every_prompt()  # this first pass learns the expected texts
        start = time.perf_counter()
        await self._send_every_prompt()
        seconds = time.perf_counter() - start
        self.outcomes.clear()
        return _PROMPTS / seconds

    async def overload(self, capacity: float, seconds: float) -> None:
        """Start clients in an open loop for this long, and wait for them all."""
        request_seconds = _OVERLOAD_FACTOR * _STREAMS / capacity  # about how long one is with the server
        due = time.perf_counter()
        end = due + seconds
        async with asyncio.TaskGroup() as group:
            while True:
                due += self._rng.expovariate(_OVERLOAD_FACTOR * capacity)
                if due >= end:
                    break
                await asyncio.sleep(due - time.perf_counter())
                (kind,) = self._rng.choices(list(_CLIENT_WEIGHTS), list(_CLIENT_WEIGHTS.values()))
                client = self._run_client(kind, request_seconds)
                group.create_task(asyncio.wait_for(client, _CLIENT_TIMEOUT_SECONDS))

    async def send_costly_requests(self, seconds: float) -> None:
        """Each kind in turn, until this long has passed."""
        end = time.perf_counter() + seconds
        for name, request in cycle(costly_requests.COSTLY_REQUESTS.items()):
            if time.perf_counter() > end:
                return
            nonces = [f"n{self._rng.getrandbits(24):x}_" for _ in range(self._rng.choice(_COSTLY_BURSTS))]
            await asyncio.gather(*(self._send_costly(name, request, nonce) for nonce in nonces))
            await asyncio.sleep(min(_COSTLY_PAUSE_SECONDS, end - time.perf_counter()))

    async def _send_costly(self, name: str, request: costly_requests.CostlyRequest, nonce: str) -> None:
        """The queue is usually full, so this tries until it gets in."""
        body = request.body(nonce)
        async with asyncio.timeout(_CLIENT_TIMEOUT_SECONDS * 3):
            while True:
                ending = await costly_requests.send(self._address, request.path, body)
                if ending != "queue_full":
                    break
                await asyncio.sleep(self._rng.random())
        counter = self.outcomes if ending in request.endings else self.faults
        counter[f"{name}, {ending}"] += 1

    async def _send_every_prompt(self) -> None:
        unsent = list(range(_PROMPTS))

        async def stream() -> None:
            while unsent:
                index = unsent.pop()
                transcript = await StreamingClient(self._address, "sse").send(self._salted_body(index))
                self._expected_texts.setdefault(index, transcript.answer)
                self._count_ending(index, transcript, "reads")

        await asyncio.gather(*(stream() for _ in range(_STREAMS)))

    def _salted_body(self, index: int) -> Json:
        """Half of the requests get a salt of their own, so that they miss the prefix cache."""
        salt = self._rng.choice(["shared", str(self._rng.random())])
        return self._bodies[index] | {"cache_salt": salt}

    async def _run_client(self, kind: _ClientKind, request_seconds: float) -> None:
        index = self._rng.randrange(_PROMPTS)
        seconds = request_seconds * 1.5 * self._rng.random() ** 2  # mostly early, sometimes after the end
        if kind == "sends half":
            self.outcomes["half sent"] += 1
            await send_half(self._address, self._salted_body(index), self._rng, seconds)
            return

        route = self._rng.choice(CANCELLABLE_ROUTES if kind == "cancels" else get_args(RouteName))
        body = self._salted_body(index)
        if kind == "stalls":
            body |= {"logprobs": True, "top_logprobs": 20}  # large frames, to fill the buffers
            seconds += request_seconds
        transcript = await StreamingClient(self._address, route, kind, seconds).send(body)
        self._count_ending(index, transcript, kind)

    def _count_ending(self, index: int, transcript: Transcript, behaviour: Behaviour) -> None:
        expected = self._expected_texts[index]
        is_whole = transcript.output_tokens == self._bodies[index]["max_tokens"]
        if is_whole:
            has_right_text = transcript.answer == expected
        else:  # a reply that is cut short may end inside a character
            has_right_text = expected.startswith(transcript.answer.rstrip("\ufffd"))

        if not has_right_text:
            self.faults["wrong text"] += 1
        elif transcript.error == "queue_full":
            self.outcomes["refused with queue_full"] += 1
        elif transcript.error == HUNG_UP:
            when = "after" if transcript.delta_times else "before"
            self.outcomes[f"hung up {when} the first token"] += 1
        elif transcript.error:
            self.faults[transcript.error] += 1
        elif is_whole:
            self.outcomes["whole, after a stall" if behaviour == "stalls" else "whole"] += 1
        elif behaviour == "cancels":
            self.outcomes["cancelled"] += 1
        else:
            self.faults["cut short"] += 1


async def _settled_resources(server: Server, expected: dict[str, float] | None = None) -> dict[str, float]:
    """What the server has in use, once that is as `expected`, or with no expectation once it stops changing.

    After a minute, the last reading is returned as it is.
    """
    previous = None
    for _ in range(300):
        await asyncio.sleep(0.2)
        metrics = await server.metrics()
        in_use = {name: metrics[name] for name in _RESOURCE_METRICS}
        if in_use == (expected or previous):
            break
        previous = in_use
    return in_use


async def run(server: Server, seconds: float, seed: int) -> Findings:
    clients = _SoakClients(server, seed)
    capacity = await clients.measure_capacity()
    restarts_before = (await server.metrics())["engine_restarts_total"]
    resident_before = server.resident_bytes_by_process()
    await costly_requests.start_sandbox(server.address)  # it keeps a descriptor open from then on
    idle = await _settled_resources(server)

    async def load() -> None:
        await asyncio.gather(clients.overload(capacity, seconds), clients.send_costly_requests(seconds))

    loading = asyncio.create_task(load())
    resident = await server.resident_bytes_during(loading, interval=_MEMORY_SAMPLE_SECONDS)
    await loading
    afterwards = await _settled_resources(server, expected=idle)
    await asyncio.sleep(min(seconds / 10, _SETTLING_SECONDS))
    resident_after = server.resident_bytes_by_process()

    metrics = await server.metrics()
    findings = Findings(
        figures={
            "capacity": f"{capacity:.1f} requests a second",
            **dict(sorted(clients.outcomes.items())),
            "preemptions": int(metrics["num_preemptions_total"]),
            "held afterwards": afterwards,
            "resident MB of each process, before": [size // 10**6 for size in resident_before],
            "resident MB of each process, after": [size // 10**6 for size in resident_after],
            "resident MB in all, at most": max(resident, default=0) // 10**6,
        }
    )
    findings.check(not clients.faults, f"faulty streams: {dict(clients.faults)}")
    released_everything = afterwards == idle and afterwards["kv_cache_usage_perc"] == 0
    findings.check(released_everything, f"before the load it held {idle}")
    findings.check(metrics["engine_restarts_total"] == restarts_before, "the engine restarted")
    findings.check(sum(resident_after) <= sum(resident_before) * _MAX_MEMORY_GROWTH, "memory grew")
    return findings
