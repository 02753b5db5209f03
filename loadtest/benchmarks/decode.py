"""One stream through the socket: its decode rate, and its longest pause beside a long prompt.

python -m loadtest.benchmarks.decode [MODEL] [--llama-bench PROGRAM --gguf FILE]
"""

import argparse
import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
from itertools import pairwise
from statistics import median

import uvloop

from loadtest.drivers import connect
from loadtest.load import Generator, Load
from loadtest.results import Spread
from loadtest.servers import SMOLLM, start
from loadtest.transcript import Transcript
from loadtest.workloads import Workload

TOKENS = 128


async def _request(url: str, prompt_tokens: int, output_tokens: int) -> Transcript:
    async with connect(url) as send:
        generator = Generator(send, Workload("fixed", prompt_tokens, output_tokens), lambda _: None)
        (request,) = (await generator.run(Load(1, 1, timeout=600), secrets.token_hex())).transcripts
    if request.error:
        sys.exit(f"a request failed: {request.error}")
    return request


async def decode_rate(url: str) -> float:
    request = await _request(url, 2, TOKENS)
    return (request.output_tokens - 1) / ((request.end or 0) - request.deltas[0])


async def longest_pause(url: str, prompt_tokens: int) -> float:
    """Of a running stream, from when a long prompt is sent until it is answered."""
    running = Transcript(time.perf_counter())
    async with connect(url) as send:
        body = next(Workload(output_tokens=10**6).conversation(secrets.token_hex(), 0, 0))
        streaming = asyncio.ensure_future(send(body, running))
        while not running.deltas and not streaming.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await _request(url, prompt_tokens, 1)
        if not streaming.cancel():
            sys.exit("the running stream ended too soon")
        await asyncio.wait([streaming])
    return max(after - before for before, after in pairwise([*running.deltas, time.perf_counter()]))


def llama_bench(program: str, gguf: str) -> float:
    threads = str(len(os.sched_getaffinity(0)))
    command = [program, "-m", gguf, "-t", threads, "-p", "0", "-n", str(TOKENS), "-r", "1", "-o", "json"]
    return float(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--llama-bench", help="alternate with this program's tg128")
    parser.add_argument("--gguf", help="the same model, for llama-bench")
    parser.add_argument("--long-prompt", type=int, default=4000, metavar="TOKENS", help="0 skips the pause")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")

    started = time.perf_counter()
    with start("streamsvc", "serve", args.model) as server:
        print(
            f"ready in {time.perf_counter() - started:.1f} s; {server.resident_bytes() / 1e9:.2f} GB resident"
        )
        url, ours, theirs = f"ws://{server.address}", [], []
        for _ in range(args.rounds + 1):  # the first round warms both up
            ours.append(uvloop.run(decode_rate(url)))
            theirs += [llama_bench(args.llama_bench, args.gguf)] if args.gguf else []
        print(f"decoding: {Spread.of(ours[1:])} tokens/s")
        if theirs:
            ratios = Spread.of([a / b for a, b in zip(ours[1:], theirs[1:], strict=True)])
            print(f"llama-bench tg{TOKENS}: {median(theirs[1:]):.1f} tokens/s; ratio {ratios}")
        if args.long_prompt:
            pauses = [uvloop.run(longest_pause(url, args.long_prompt)) * 1e3 for _ in range(args.rounds)]
            print(f"longest pause beside a prompt of {args.long_prompt} tokens: {Spread.of(pauses)} ms")
        print(f"afterwards {server.resident_bytes() / 1e9:.2f} GB resident")


if __name__ == "__main__":
    main()
