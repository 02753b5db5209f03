"""What readers that have stopped reading do to the gaps in other streams, on the scripted backend."""

import asyncio
from itertools import pairwise
from statistics import median

from loadtest.faults.bad_clients import Route, Visitor
from loadtest.faults.findings import Findings
from loadtest.results import Latency, Spread
from loadtest.servers import Server
from loadtest.workloads import opening

_STREAMS, _STALLED, _ROUNDS = 32, 100, 5
_TOKENS = 600  # in which a stalled reader's buffers fill
_MOST_RISE = 1.1
_ROUTES: tuple[Route, ...] = "websocket", "chat"
_BODY = {"messages": opening("Be brief.", "Count.")}


async def _p99_gap(server: Server) -> float:
    body = _BODY | {"max_tokens": _TOKENS}
    visits = (Visitor(server.address, _ROUTES[n % 2]).visit(body) for n in range(_STREAMS))
    gaps = Latency.of(b - a for read in await asyncio.gather(*visits) for a, b in pairwise(read.deltas))
    assert gaps
    return gaps.p99


async def _round(server: Server) -> tuple[float, float, float]:
    alone = await _p99_gap(server)
    visitors = (Visitor(server.address, _ROUTES[n % 2], "stalls", 3600) for n in range(_STALLED))
    stalled = [asyncio.create_task(visitor.visit(_BODY)) for visitor in visitors]
    while (await server.metrics())["num_requests_running"] < _STALLED:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    filling, full = await _p99_gap(server), await _p99_gap(server)
    for visit in stalled:
        visit.cancel()
    await asyncio.wait(stalled)
    return alone, filling, full


async def run(server: Server) -> Findings:
    findings, rounds = Findings(), [await _round(server) for _ in range(_ROUNDS)]
    findings.figures["p99 gap alone"] = f"{median(gaps[0] for gaps in rounds):.1f} ms"
    for column, name in ((1, "while their buffers fill"), (2, "once they are full")):
        ratios = [gaps[column] / gaps[0] for gaps in rounds]
        findings.figures[f"beside {_STALLED} stalled readers, {name}"] = f"{Spread.of(ratios)} times"
        findings.check(median(ratios) < _MOST_RISE, f"the gap rose {name}")
    return findings
