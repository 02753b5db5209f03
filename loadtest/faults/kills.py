"""Kills the engine's process again and again, under streams that would otherwise go on.

Each time, every stream must end with `engine_failed`, and the restarted engine must answer as before.
"""

import asyncio
import os
import signal
import time
from collections import Counter
from statistics import median
from typing import get_args

from loadtest.faults.bad_clients import RouteName, StreamingClient
from loadtest.faults.findings import Findings
from loadtest.servers import Server
from loadtest.transcript import Transcript
from loadtest.workloads import opening_messages

_ROUTES = get_args(RouteName) * 3  # one stream for each entry
_TIMEOUT_SECONDS = 120  # for one kill and its recovery
_ENDLESS_BODY = {"messages": opening_messages("Be brief.", "Count."), "ignore_eos": True, "temperature": 0}


async def run(server: Server, kills: int) -> Findings:
    findings = Findings()
    endings = Counter[str | None]()
    notice_seconds = []
    recovery_seconds = []
    expected_answer = (await _short_request(server)).answer
    for _ in range(kills):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            clients = [StreamingClient(server.address, route) for route in _ROUTES]
            streams = asyncio.gather(*(client.send(_ENDLESS_BODY) for client in clients))
            await _wait_until_submitted(server, len(clients))
            os.kill(server.engine_pid(), signal.SIGKILL)
            killed_at = time.perf_counter()

            endings.update(transcript.error for transcript in await streams)
            notice_seconds.append(time.perf_counter() - killed_at)
            findings.check(not await server.is_healthy(), "/health did not notice")

            while not await server.is_healthy():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            recovery_seconds.append(time.perf_counter() - killed_at)
            reply = await _short_request(server)
            findings.check(reply.error is None and reply.answer == expected_answer, "service did not return")

    findings.figures = {
        "endings": dict(endings),
        "until the last client knew": (
            f"{median(notice_seconds) * 1e3:.0f} ms, at most {max(notice_seconds) * 1e3:.0f}"
        ),
        "until service returned": f"{median(recovery_seconds):.1f} s, at most {max(recovery_seconds):.1f}",
    }
    findings.check(endings == {"engine_failed": kills * len(_ROUTES)}, "a stream ended in another way")
    metrics = await server.metrics()
    findings.check(metrics["engine_restarts_total"] == kills, "restarts were miscounted")
    return findings


async def _short_request(server: Server) -> Transcript:
    return await StreamingClient(server.address, "sse").send(_ENDLESS_BODY | {"max_tokens": 8})


async def _wait_until_submitted(server: Server, request_count: int) -> None:
    """Return once the engine has all of the requests, and is running at least one."""
    while True:
        metrics = await server.metrics()
        running = metrics["num_requests_running"]
        if running > 0 and running + metrics["num_requests_waiting"] == request_count:
            break
    await asyncio.sleep(0.05)  # a request also counts as waiting while its prompt is being encoded
