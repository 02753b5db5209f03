"""Kills the engine's process again and again, under streams that would otherwise go on."""

import asyncio
import os
import signal
import time
from collections import Counter
from statistics import median
from typing import get_args

from loadtest.faults.bad_clients import Route, Visitor
from loadtest.faults.findings import Findings
from loadtest.servers import Server
from loadtest.workloads import opening

_STREAMS = 12
_PATIENCE_SECONDS = 120
_BODY = {"messages": opening("Be brief.", "Count."), "ignore_eos": True, "temperature": 0}


async def run(server: Server, kills: int) -> Findings:
    findings, endings, told, back = Findings(), Counter[str | None](), [], []
    routes = get_args(Route) * (_STREAMS // 4)
    short = _BODY | {"max_tokens": 8}
    answer = (await Visitor(server.address, "sse").visit(short)).answer
    for _ in range(kills):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            visits = asyncio.gather(*(Visitor(server.address, route).visit(_BODY) for route in routes))
            while True:
                metrics = await server.metrics()
                if 0 < metrics["num_requests_running"] == _STREAMS - metrics["num_requests_waiting"]:
                    break
            await asyncio.sleep(0.05)  # for the last to be encoded
            os.kill(*server.children(), signal.SIGKILL)  # type: ignore[call-arg]
            killed = time.perf_counter()
            endings.update(transcript.error for transcript in await visits)
            told.append(time.perf_counter() - killed)
            findings.check(not await server.is_healthy(), "/health did not notice")
            while not await server.is_healthy():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            back.append(time.perf_counter() - killed)
            again = await Visitor(server.address, "sse").visit(short)
            findings.check((again.answer, again.error) == (answer, None), "service did not return")

    findings.figures = {
        "endings": dict(endings),
        "until the last client knew": f"{median(told) * 1e3:.0f} ms, at most {max(told) * 1e3:.0f}",
        "until service returned": f"{median(back):.1f} s, at most {max(back):.1f}",
    }
    findings.check(endings == {"engine_failed": kills * _STREAMS}, "a stream ended in another way")
    findings.check((await server.metrics())["engine_restarts_total"] == kills, "restarts were miscounted")
    return findings
