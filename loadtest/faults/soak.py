"""Twice the load that a server can take, from clients that cancel, stall and hang up.

On a CPU a seeded reply is the same under any load, so every text is known beforehand.
"""

import asyncio
import random
import time
from collections import Counter
from statistics import median
from typing import get_args

from loadtest.faults.bad_clients import CAN_CANCEL, Habit, Route, Visitor, send_half
from loadtest.faults.findings import Findings
from loadtest.servers import Server
from loadtest.transcript import Transcript
from loadtest.workloads import Workload
from streamsvc.protocol.request import Json

_PROMPTS, _STREAMS = 48, 12
_PATIENCE_SECONDS = 120
_MOST_GROWTH = 1.02
_HELD = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting", "tasks", "connections")


class _Soak:
    def __init__(self, server: Server, seed: int) -> None:
        self._address, self._rng = server.address, random.Random(seed)
        workload = Workload("mixed", prompt_tokens=64, output_tokens=32)
        self._bodies = [
            next(workload.conversation(str(seed), n, 0)) | {"temperature": 1, "seed": n}
            for n in range(_PROMPTS)
        ]
        self._texts: dict[int, str] = {}
        self.outcomes = Counter[str]()
        self.faults = Counter[str]()
        self.wait = 1.0  # about how long a request is with the server

    async def capacity(self) -> float:
        """Requests a second, in a closed loop. The first pass learns the texts."""

        async def stream(numbers: list[int]) -> None:
            while numbers:
                transcript = await Visitor(self._address, "sse").visit(self._body(number := numbers.pop()))
                self._texts.setdefault(number, transcript.answer)
                self._judge(number, transcript)

        for _ in range(2):
            numbers, began = list(range(_PROMPTS)), time.perf_counter()
            await asyncio.gather(*(stream(numbers) for _ in range(_STREAMS)))
        self.outcomes.clear()
        return _PROMPTS / (time.perf_counter() - began)

    async def overload(self, rate: float, seconds: float) -> None:
        """Clients that read to the end come at twice `rate`. Half as many again misbehave."""
        rng, due = self._rng, time.perf_counter()
        end, self.wait = due + seconds, 3 * _STREAMS / rate
        async with asyncio.TaskGroup() as group:
            while (due := due + rng.expovariate(3 * rate)) < end:
                await asyncio.sleep(due - time.perf_counter())
                habit = rng.choices(["stays", "stalls", "cancels", "hangs up", None], [10, 2, 2, 3, 1])[0]
                group.create_task(asyncio.wait_for(self._visit(habit), _PATIENCE_SECONDS))  # type: ignore[arg-type]

    def _body(self, number: int) -> Json:
        """Half of them miss the prefix cache."""
        return self._bodies[number] | {"cache_salt": self._rng.choice(["shared", str(self._rng.random())])}

    async def _visit(self, habit: Habit | None) -> None:
        rng = self._rng
        number, seconds = rng.randrange(_PROMPTS), self.wait * 1.5 * rng.random() ** 2
        if habit is None:
            self.outcomes["half sent"] += 1
            return await send_half(self._address, self._body(number), rng, seconds)
        route = rng.choice(CAN_CANCEL if habit == "cancels" else get_args(Route))
        bulk = {"logprobs": True, "top_logprobs": 20} if habit == "stalls" else {}
        visitor = Visitor(self._address, route, habit, seconds + self.wait * (habit == "stalls"))
        return self._judge(number, await visitor.visit(self._body(number) | bulk), habit)

    def _judge(self, number: int, transcript: Transcript, habit: Habit = "stays") -> None:
        whole = transcript.output_tokens == self._bodies[number]["max_tokens"]
        text, due = transcript.answer, self._texts[number]
        if text != due if whole else not due.startswith(text.rstrip("\ufffd")):
            self.faults["wrong text"] += 1
        elif transcript.error == "queue_full":
            self.outcomes["refused with queue_full"] += 1
        elif transcript.error == "left":
            self.outcomes[f"hung up {'after' if transcript.deltas else 'before'} the first token"] += 1
        elif transcript.error or not (whole or habit == "cancels"):
            self.faults[transcript.error or "cut short"] += 1
        else:
            self.outcomes[
                "cancelled" if not whole else "whole, after a stall" if habit == "stalls" else "whole"
            ] += 1


async def _held(server: Server) -> dict[str, float]:
    metrics = await server.metrics()
    return {name: metrics[name] for name in (*_HELD, "process_open_fds")}


async def _settled(server: Server, idle: dict[str, float] | None = None) -> dict[str, float]:
    """What is held once it is `idle` again, or has stopped changing."""
    before = None
    for _ in range(300):
        await asyncio.sleep(0.2)
        if (held := await _held(server)) == (idle or before):
            break
        before = held
    return held


async def run(server: Server, seconds: float, seed: int) -> Findings:
    soak, findings = _Soak(server, seed), Findings()
    rate = await soak.capacity()
    idle, resident = await _settled(server), []
    load = asyncio.create_task(soak.overload(rate, seconds))
    while not (await asyncio.wait([load], timeout=seconds / 50))[0]:
        resident.append(server.resident_bytes())
    await load
    held = await _settled(server, idle)
    early, late = median(resident[10:20]), median(resident[40:50])

    findings.figures = {"capacity": f"{rate:.1f} requests a second", **dict(sorted(soak.outcomes.items()))}
    findings.figures["preemptions"] = int((await server.metrics())["num_preemptions_total"])
    findings.figures["held afterwards"] = held
    findings.figures["resident, second and last fifth"] = f"{early / 1e6:.0f} MB, {late / 1e6:.0f} MB"
    findings.check(not soak.faults, f"faulty streams: {dict(soak.faults)}")
    findings.check(held == idle and not held["kv_cache_usage_perc"], f"before the load it held {idle}")
    findings.check(late <= early * _MOST_GROWTH, "memory grew")
    return findings
