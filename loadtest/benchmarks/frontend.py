"""What the front end alone costs: CPU time a frame, against bare websockets, and memory a stream.

python -m loadtest.benchmarks.frontend [MODEL]
"""

import argparse
import asyncio
import resource
import sys
from statistics import median

import uvloop

from loadtest.drivers import connect
from loadtest.load import Generator, Load
from loadtest.results import Spread
from loadtest.servers import SMOLLM, Server, start
from loadtest.transcript import Transcript
from loadtest.workloads import Workload

STEP = "--step-ms", "15"  # long enough for the generator to keep up, so that deltas don't merge
ROUTES = {"WebSocket": "ws://{}", "SSE": "http://{}/v1/stream", "chat completions": "http://{}/v1"}


async def _run(url: str, streams: int, tokens: int) -> list[Transcript]:
    async with connect(url) as send:
        generator = Generator(send, Workload(output_tokens=tokens), lambda _: None)
        transcripts = (await generator.run(Load(streams, streams), "front end")).transcripts
    if errors := {request.error for request in transcripts if request.error}:
        sys.exit(f"requests failed: {errors}")
    return transcripts


def frame_microseconds(server: Server, route: str, streams: int, tokens: int) -> float:
    """All of the server's CPU time, connecting and encoding prompts included, over the deltas that came."""
    before = server.cpu_seconds()
    transcripts = uvloop.run(_run(route.format(server.address), streams, tokens))
    return (server.cpu_seconds() - before) * 1e6 / sum(len(request.deltas) for request in transcripts)


async def stream_bytes(server: Server, route: str, streams: int) -> float:
    """The rise in resident memory while that many are open, each on a connection of its own."""
    await _run(route.format(server.address), 8, 2)
    idle = peak = server.resident_bytes()
    running = asyncio.create_task(_run(route.format(server.address), streams, 60))
    while not (await asyncio.wait([running], timeout=0.2))[0]:
        peak = max(peak, server.resident_bytes())
    if max(r.deltas[0] for r in running.result()) > min(r.deltas[-1] for r in running.result()):
        sys.exit("the streams were not all open at once")
    return (peak - idle) / streams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    with (
        start("loadtest.scripted", args.model, *STEP) as ours,
        start("loadtest.benchmarks.bare", *STEP) as bare,
    ):
        cases = {"bare": (bare, ROUTES["WebSocket"])} | {
            name: (ours, route) for name, route in ROUTES.items()
        }
        rounds = [
            {name: frame_microseconds(*case, streams=256, tokens=256) for name, case in cases.items()}
            for _ in range(args.rounds + 1)
        ][1:]  # the first warms up
    for name in cases:
        ratios = Spread.of([costs[name] / costs["bare"] for costs in rounds])
        print(f"{name}: {median(costs[name] for costs in rounds):.1f} µs a frame, {ratios} times bare")
    for name, route in ROUTES.items():
        with start("loadtest.scripted", args.model, "--step-ms", "200") as ours:
            cost = uvloop.run(stream_bytes(ours, route, 2000))
        print(f"{name}: {cost / 1e3:.0f} kB for each of 2,000 open streams")


if __name__ == "__main__":
    main()
