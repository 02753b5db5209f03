"""Warms servers up, and then runs each load on each of them in turn, round after round."""

import secrets
from contextlib import AsyncExitStack

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from loadtest.drivers import connect
from loadtest.load import Generator, Load
from loadtest.results import Results, summarise
from loadtest.transcript import Transcript
from loadtest.workloads import Workload


class Unreachable(Exception):
    """A server failed the first, tiny request."""


async def measure(
    results: Results, urls: dict[str, str], loads: list[Load], rounds: int, api_key: str | None = None
) -> None:
    """Add to `results.runs` as they end. `urls` is by name."""
    workload, counts = results.workload, {"tokens": 0, "errors": 0}
    turns = workload.turns if workload.kind == "agent" else 1
    total = sum(load.conversations for load in loads) * turns * rounds * len(urls)
    counters = "{task.fields[tokens]:,} tokens, {task.fields[errors]} errors"
    with Progress(
        *Progress.get_default_columns(),
        counters,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task("Warming up", total=total, tokens=0, errors=0)

        def count(request: Transcript) -> None:
            counts["tokens"] += request.output_tokens
            counts["errors"] += bool(request.error)
            bar.update(task, advance=1, tokens=counts["tokens"], errors=counts["errors"])

        async with AsyncExitStack() as connections:
            generators = {}
            for name, url in urls.items():
                send = await connections.enter_async_context(connect(url, api_key))
                generators[name] = Generator(send, workload, count)
                if problem := await generators[name].calibrate(loads[0].timeout):
                    raise Unreachable(f"{name} failed its first request ({problem})")
                warm_up = Generator(send, Workload(output_tokens=64, fields=workload.fields), lambda _: None)
                await warm_up.run(Load(2, 2, timeout=loads[0].timeout), secrets.token_hex())
            bar.reset(task)
            for round in range(rounds):
                for index, load in enumerate(loads):
                    for name in list(urls)[:: -1 if round % 2 else 1]:  # neither is always the first
                        bar.update(task, description=escape(f"Round {round + 1}: {name}, {load}"))
                        observed = await generators[name].run(load, f"{results.seed}/{round}/{index}")
                        results.runs.append(summarise(name, load, observed, results.target))
