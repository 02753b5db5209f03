"""Checks that readers which have stopped reading don't widen the gaps between other streams' tokens.

It runs on the scripted backend, whose steps take the same time under any load.
"""

import asyncio
from itertools import cycle, islice, pairwise
from statistics import median
from typing import NamedTuple

from loadtest.faults.bad_clients import RouteName, StreamingClient
from loadtest.faults.findings import Findings
from loadtest.measures import Spread
from loadtest.results import Latency
from loadtest.servers import Server
from loadtest.workloads import opening_messages

_MEASURED_STREAMS = 32
_STALLED_STREAMS = 100
_ROUNDS = 5
_MEASURED_TOKENS = 600  # a stalled reader's buffers fill within this many steps
_MAX_GAP_RATIO = 1.1
_ROUTES: tuple[RouteName, ...] = ("websocket", "chat")
_BODY = {"messages": opening_messages("Be brief.", "Count.")}


class _RoundGaps(NamedTuple):
    """The 99th percentile of the gaps in the measured streams, in milliseconds."""

    alone: float
    buffers_filling: float
    buffers_full: float


def _alternating_routes(count: int) -> list[RouteName]:
    return list(islice(cycle(_ROUTES), count))


async def _p99_gap(server: Server) -> float:
    body = _BODY | {"max_tokens": _MEASURED_TOKENS}
    clients = [StreamingClient(server.address, route) for route in _alternating_routes(_MEASURED_STREAMS)]
    transcripts = await asyncio.gather(*(client.send(body) for client in clients))
    gaps = Latency.of(
        after - before for transcript in transcripts for before, after in pairwise(transcript.delta_times)
    )
    assert gaps
    return gaps.p99


async def _measure_round(server: Server) -> _RoundGaps:
    alone = await _p99_gap(server)

    stalled = [
        asyncio.create_task(StreamingClient(server.address, route, "stalls", seconds=3600).send(_BODY))
        for route in _alternating_routes(_STALLED_STREAMS)
    ]
    while (await server.metrics())["num_requests_running"] < _STALLED_STREAMS:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    buffers_filling = await _p99_gap(server)
    buffers_full = await _p99_gap(server)

    for task in stalled:
        task.cancel()
    await asyncio.wait(stalled)
    return _RoundGaps(alone, buffers_filling, buffers_full)


async def run(server: Server) -> Findings:
    rounds = [await _measure_round(server) for _ in range(_ROUNDS)]
    findings = Findings()
    findings.figures["p99 gap alone"] = f"{median(gaps.alone for gaps in rounds):.1f} ms"
    ratios_by_phase = {
        "while their buffers fill": [gaps.buffers_filling / gaps.alone for gaps in rounds],
        "once they are full": [gaps.buffers_full / gaps.alone for gaps in rounds],
    }
    for phase, ratios in ratios_by_phase.items():
        findings.figures[f"beside {_STALLED_STREAMS} stalled readers, {phase}"] = f"{Spread.of(ratios)} times"
        findings.check(median(ratios) < _MAX_GAP_RATIO, f"the gap rose {phase}")
    return findings
