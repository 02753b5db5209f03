"""Warms servers up, and then runs each load on each of them in turn, round after round.

The `run` and `compare` commands call `run_rounds`, which keeps a `LoadGenerator` for each server.
"""

import secrets
from contextlib import AsyncExitStack

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from loadtest.drivers import Driver, connect
from loadtest.load import Load, LoadGenerator
from loadtest.results import Results
from loadtest.summary import summarise
from loadtest.transcript import Transcript
from loadtest.workloads import Workload


class Unreachable(Exception):
    """A server failed the first, tiny request."""


class _RequestProgress:
    """A progress bar on stderr, with running counts of tokens and errors."""

    def __init__(self, total_requests: int) -> None:
        self.bar = Progress(
            *Progress.get_default_columns(),
            "{task.fields[tokens]:,} tokens, {task.fields[errors]} errors",
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
        )
        self._task = self.bar.add_task("Warming up", total=total_requests, tokens=0, errors=0)
        self._tokens = 0
        self._errors = 0

    def restart_clock(self) -> None:
        self.bar.reset(self._task)

    def describe(self, text: str) -> None:
        self.bar.update(self._task, description=escape(text))

    def count(self, request: Transcript) -> None:
        self._tokens += request.output_tokens
        if request.error:
            self._errors += 1
        self.bar.update(self._task, advance=1, tokens=self._tokens, errors=self._errors)


async def run_rounds(
    results: Results, urls_by_name: dict[str, str], loads: list[Load], rounds: int, api_key: str | None = None
) -> None:
    """Each run is appended to `results.runs` as it ends, so that an interrupted test keeps those so far."""
    workload = results.workload
    timeout = loads[0].timeout
    conversations = sum(load.conversations for load in loads) * rounds * len(urls_by_name)
    progress = _RequestProgress(conversations * workload.requests_per_conversation)

    async with AsyncExitStack() as stack:
        stack.enter_context(progress.bar)
        generators = {}
        for name, url in urls_by_name.items():
            send = await stack.enter_async_context(connect(url, api_key))
            generators[name] = LoadGenerator(send, workload, progress.count)
            if problem := await generators[name].calibrate(timeout):
                raise Unreachable(f"{name} failed its first request ({problem})")
            await _warm_up(send, workload, timeout)
        progress.restart_clock()

        names = list(urls_by_name)
        for round_index in range(rounds):
            for load_index, load in enumerate(loads):
                seed = f"{results.seed}/{round_index}/{load_index}"
                for name in names:
                    progress.describe(f"Round {round_index + 1}: {name}, {load}")
                    observed = await generators[name].run(load, seed)
                    results.runs.append(summarise(name, load, observed, results.target))
            names.reverse()  # so that neither server is always the first


async def _warm_up(send: Driver, workload: Workload, timeout: float) -> None:  # noqa: ASYNC109
    generator = LoadGenerator(send, Workload(output_tokens=64, fields=workload.fields))
    await generator.run(Load(conversations=2, streams=2, timeout=timeout), seed=secrets.token_hex())
