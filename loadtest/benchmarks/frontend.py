"""Measures what the front end alone costs: CPU time a frame, against bare websockets, and memory a stream.

python -m loadtest.benchmarks.frontend [MODEL]
"""

import argparse
import asyncio
import resource
import sys
from statistics import median

import uvloop

from loadtest.drivers import connect
from loadtest.load import Load, LoadGenerator
from loadtest.measures import Spread
from loadtest.servers import SMOLLM, Server, start
from loadtest.transcript import Transcript
from loadtest.workloads import Workload

_URL_PATTERNS = {"WebSocket": "ws://{}", "SSE": "http://{}/v1/stream", "chat completions": "http://{}/v1"}

_CPU_STREAMS = 256
_CPU_TOKENS = 256
_CPU_STEP_MS = 15  # long enough for the load generator to keep up, so that deltas don't merge

_MEMORY_STREAMS = 2000
_MEMORY_TOKENS = 60
_MEMORY_STEP_MS = 200  # long enough for every stream to open before the first one ends


async def _run_streams(server: Server, api: str, streams: int, tokens: int) -> list[Transcript]:
    async with connect(_URL_PATTERNS[api].format(server.address)) as send:
        generator = LoadGenerator(send, Workload(output_tokens=tokens))
        observed = await generator.run(Load(conversations=streams, streams=streams), seed="front end")
    if errors := {request.error for request in observed.transcripts if request.error}:
        sys.exit(f"requests failed: {errors}")
    return observed.transcripts


def _microseconds_per_frame(server: Server, api: str) -> float:
    """All of the server's CPU time, connecting and encoding prompts included, over the deltas that came."""
    cpu_before = server.cpu_seconds()
    transcripts = uvloop.run(_run_streams(server, api, _CPU_STREAMS, _CPU_TOKENS))
    cpu_seconds = server.cpu_seconds() - cpu_before
    return cpu_seconds * 1e6 / sum(len(request.delta_times) for request in transcripts)


async def _bytes_per_stream(server: Server, api: str) -> float:
    """From the rise in resident memory while many streams are open, each on a connection of its own."""
    await _run_streams(server, api, streams=8, tokens=2)  # warms up
    idle = server.resident_bytes()
    streams = asyncio.create_task(_run_streams(server, api, _MEMORY_STREAMS, _MEMORY_TOKENS))
    samples = await server.resident_bytes_during(streams, interval=0.2)

    transcripts = await streams
    last_to_begin = max(request.delta_times[0] for request in transcripts)
    first_to_end = min(request.delta_times[-1] for request in transcripts)
    if last_to_begin > first_to_end:
        sys.exit("the streams were not all open at once")
    peak = max([idle, *samples])
    return (peak - idle) / _MEMORY_STREAMS


def _measure_cpu_round(ours: Server, bare: Server) -> dict[str, float]:
    costs = {"bare": _microseconds_per_frame(bare, "WebSocket")}
    for api in _URL_PATTERNS:
        costs[api] = _microseconds_per_frame(ours, api)
    return costs


def _print_cpu_costs(model: str, round_count: int) -> None:
    with (
        start("loadtest.scripted", model, "--step-ms", str(_CPU_STEP_MS)) as ours,
        start("loadtest.benchmarks.bare", "--step-ms", str(_CPU_STEP_MS)) as bare,
    ):
        _measure_cpu_round(ours, bare)  # warms up
        rounds = [_measure_cpu_round(ours, bare) for _ in range(round_count)]
    for name in ("bare", *_URL_PATTERNS):
        ratios = Spread.of([costs[name] / costs["bare"] for costs in rounds])
        print(f"{name}: {median(costs[name] for costs in rounds):.1f} µs a frame, {ratios} times bare")


def _print_memory_costs(model: str) -> None:
    for api in _URL_PATTERNS:
        with start("loadtest.scripted", model, "--step-ms", str(_MEMORY_STEP_MS)) as server:
            cost = uvloop.run(_bytes_per_stream(server, api))
        print(f"{api}: {cost / 1e3:.0f} kB for each of {_MEMORY_STREAMS:,} open streams")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    _, open_files_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files_limit, open_files_limit))

    _print_cpu_costs(args.model, args.rounds)
    _print_memory_costs(args.model)


if __name__ == "__main__":
    main()
