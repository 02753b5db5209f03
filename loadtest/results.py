"""What a load test found, as it is saved. Times are in milliseconds."""

import math
import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec
from msgspec import Struct

from loadtest.load import Load, Observed
from loadtest.transcript import Transcript
from loadtest.workloads import Workload

VERSION = 1


class Latency(Struct, frozen=True):
    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Latency | None":
        """By nearest rank."""
        ranked = sorted(seconds)
        ranks = (math.ceil(len(ranked) * percent / 100) - 1 for percent in (50, 95, 99, 100))
        return cls(*(round(ranked[rank] * 1e3, 3) for rank in ranks)) if ranked else None


class Target(Struct, frozen=True):
    """A request is good if it succeeds within both."""

    first_token: float = 1000
    per_token: float = 100  # the mean, after the first

    def is_met_by(self, request: Transcript) -> bool:
        first, end = _first_token(request), request.end or math.inf
        pace = (end - first) / max(request.output_tokens - 1, 1)
        return (first - request.start) * 1e3 <= self.first_token and pace * 1e3 <= self.per_token


class Run(Struct, frozen=True):
    """One server under one load, once. Only requests that succeeded count in its figures."""

    server: str
    load: Load
    seconds: float
    requests: int
    errors: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    good_requests: int
    first_token: Latency | None
    between_tokens: Latency | None  # between deltas, of which one may carry several tokens
    end_to_end: Latency | None
    warnings: list[str]


class Results(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    started: str
    machine: str  # the generator's
    seed: int
    workload: Workload
    target: Target
    runs: list[Run]

    @property
    def servers(self) -> list[str]:
        return list(dict.fromkeys(run.server for run in self.runs))

    @property
    def loads(self) -> list[Load]:
        return list(dict.fromkeys(run.load for run in self.runs))

    def rounds(self, server: str, load: Load) -> list[Run]:
        return [run for run in self.runs if (run.server, run.load) == (server, load)]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))

    @classmethod
    def read(cls, path: Path) -> "Results":
        class Versioned(Struct):
            version: int

        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=Versioned).version) != VERSION:
            raise ValueError(f"its format is version {version}, and this release reads version {VERSION}")
        return msgspec.json.decode(text, type=cls)


Measure = Callable[[Run], float | None]


def tokens_a_second(run: Run) -> float:
    return run.output_tokens / run.seconds


def goodput(run: Run) -> float:
    return run.good_requests / run.seconds


def latency(name: str, percentile: str) -> Measure:
    return lambda run: getattr(getattr(run, name), percentile, None)


def typical(runs: Iterable[Run], measure: Measure) -> float | None:
    values = [value for run in runs if (value := measure(run)) is not None]
    return median(values) if values else None


class Spread(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.least:.2f} to {self.most:.2f})"


def ratio(ours: list[Run], theirs: list[Run], measure: Measure) -> Spread | None:
    """Taken within each round, so that a machine's drift cancels."""
    pairs = zip(map(measure, ours), map(measure, theirs), strict=False)
    ratios = [a / b for a, b in pairs if a is not None and b]
    return Spread.of(ratios) if ratios else None


def summarise(server: str, load: Load, observed: Observed, target: Target) -> Run:
    done = [request for request in observed.transcripts if not request.error]
    warnings = []
    if observed.own_cpu > 0.8 or observed.own_lag > 0.025:
        state = (
            f"it used {observed.own_cpu:.0%} of a core, and ran {observed.own_lag * 1e3:.0f} ms late at p95"
        )
        warnings.append(f"the generator may be the bottleneck: {state}")
    if len(observed.transcripts) < load.conversations:
        warnings.append(f"the time limit came after {len(observed.transcripts)} requests")
    return Run(
        server,
        load,
        observed.seconds,
        len(observed.transcripts),
        Counter(request.error for request in observed.transcripts if request.error),
        sum(request.prompt_tokens for request in done),
        sum(request.cached_tokens for request in done),
        sum(request.output_tokens for request in done),
        sum(map(target.is_met_by, done)),
        Latency.of(_first_token(request) - request.start for request in done),
        Latency.of(after - before for request in done for before, after in pairwise(request.deltas)),
        Latency.of(request.end - request.start for request in done if request.end),
        warnings,
    )


def _first_token(request: Transcript) -> float:
    """A reply with no text at all has only its end to go by."""
    return request.deltas[0] if request.deltas else request.end or math.inf


def this_machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores, {name[1] if name else platform.machine()}"
