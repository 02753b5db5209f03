"""Decode speed through the socket, start-up time and memory, on loopback. Linux only.

python -m loadtest.decode [MODEL] [--llama-bench PROGRAM --gguf FILE]
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import uvloop

from streamsvc import Client, Done, Start

TOKENS = 128


@contextmanager
def server(model: str) -> Iterator[tuple[str, int]]:
    """The URL and process id of a server that is ready."""
    command = [sys.executable, "-m", "streamsvc", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout and re.search(r"ws://\S+", process.stdout.readline())):
                sys.exit("the server did not start")
            yield url[0], process.pid
        finally:
            process.terminate()
            process.communicate()


def resident_bytes(pid: int) -> int:
    """Of a process and its children. Libraries that they share are counted for each."""
    children = [
        child
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return own + sum(resident_bytes(int(child)) for child in children)


async def _stream(client: Client, words: int) -> tuple[float, float]:
    """When the first token and the last arrived."""
    text = " ".join(random.choices(["river", "stone", "light", "bird", "cloud", "road"], k=words))
    messages, first = [{"role": "user", "content": f"Write a long story about: {text}"}], None
    async for frame in client.stream(messages, max_tokens=TOKENS, ignore_eos=True, temperature=0):
        if first is None and not isinstance(frame, Start):
            first = time.perf_counter()
        if isinstance(frame, Done) and frame.usage.completion_tokens != TOKENS:
            sys.exit(f"a stream ended after {frame.usage.completion_tokens} tokens")
    return first or 0.0, time.perf_counter()


async def _streams(url: str, count: int, words: int) -> tuple[float, list[tuple[float, float]]]:
    async with Client(url) as client:
        return time.perf_counter(), await asyncio.gather(*(_stream(client, words) for _ in range(count)))


def decode_rate(url: str) -> float:
    _, [(first, last)] = uvloop.run(_streams(url, 1, words=2))
    return (TOKENS - 1) / (last - first)


def chat_load(url: str, count: int) -> tuple[float, float]:
    """Output tokens a second, prefill included, and the median seconds to a first token."""
    start, spans = uvloop.run(_streams(url, count, words=92))  # about 128 tokens with the template's
    return count * TOKENS / (max(last for _, last in spans) - start), median(
        first - start for first, _ in spans
    )


def llama_bench(program: str, gguf: str) -> float:
    threads = str(len(os.sched_getaffinity(0)))
    command = [program, "-m", gguf, "-t", threads, "-p", "0", "-n", str(TOKENS), "-r", "1", "-o", "json"]
    return float(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-bench", help="alternate with this program's tg128")
    parser.add_argument("--gguf", help="the same model, for llama-bench")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")

    started = time.perf_counter()
    with server(args.model) as (url, pid):
        print(f"ready in {time.perf_counter() - started:.1f} s; {resident_bytes(pid) / 1e9:.2f} GB resident")
        ours, theirs = [], []
        for _ in range(args.rounds + 1):  # the first round warms both up
            ours.append(decode_rate(url))
            theirs += [llama_bench(args.llama_bench, args.gguf)] if args.gguf else []
        print(
            f"decode, 1 stream: {median(ours[1:]):.1f} tokens/s ({min(ours[1:]):.1f} to {max(ours[1:]):.1f})"
        )
        if theirs:
            ratio = median(a / b for a, b in zip(ours[1:], theirs[1:], strict=True))
            print(f"llama-bench tg{TOKENS}: {median(theirs[1:]):.1f} tokens/s; median ratio {ratio:.2f}")
        for count in (1, 16):
            rates, waits = zip(*(chat_load(url, count) for _ in range(3)), strict=True)
            print(f"{count} at once: {median(rates):.0f} tokens/s, first token {median(waits) * 1e3:.0f} ms")
        print(f"afterwards {resident_bytes(pid) / 1e9:.2f} GB resident")


if __name__ == "__main__":
    main()
