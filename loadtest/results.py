"""What a load test found, as it is saved. Latencies are in milliseconds.

The fields of these structs, and of `Load` and `Workload`, are the keys of the saved JSON.
"""

import math
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from loadtest.load import Load
from loadtest.workloads import Workload

FORMAT_VERSION = 1


class Latency(Struct, frozen=True):
    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> "Latency | None":
        """The percentiles by nearest rank, or None if there are no samples."""
        ranked = sorted(seconds)
        if not ranked:
            return None

        def percentile(percent: int) -> float:
            rank = math.ceil(len(ranked) * percent / 100)
            return round(ranked[rank - 1] * 1e3, 3)

        return cls(p50=percentile(50), p95=percentile(95), p99=percentile(99), max=percentile(100))


class GoodputTarget(Struct, frozen=True):
    """A request is good if it succeeds within both of these times."""

    first_token: float = 1000
    per_token: float = 100  # the mean over the tokens after the first


class Run(Struct, frozen=True):
    """One server under one load, once. Only requests that succeeded count in its figures."""

    server: str
    load: Load
    seconds: float
    requests: int
    errors: dict[str, int]  # the number of each kind
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    good_requests: int
    first_token: Latency | None
    between_tokens: Latency | None  # between deltas, of which one may carry several tokens
    end_to_end: Latency | None
    warnings: list[str]


class _VersionOnly(Struct):
    version: int


class Results(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    started: str
    machine: str  # the one that generated the load
    seed: int
    workload: Workload
    target: GoodputTarget
    runs: list[Run]

    @property
    def servers(self) -> list[str]:
        return list(dict.fromkeys(run.server for run in self.runs))

    @property
    def loads(self) -> list[Load]:
        return list(dict.fromkeys(run.load for run in self.runs))

    def runs_of(self, server: str, load: Load) -> list[Run]:
        """One run for each round."""
        return [run for run in self.runs if run.server == server and run.load == load]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)))

    @classmethod
    def read(cls, path: Path) -> "Results":
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_VersionOnly).version
        if version != FORMAT_VERSION:
            raise ValueError(
                f"its format is version {version}, and this release reads version {FORMAT_VERSION}"
            )
        return msgspec.json.decode(text, type=cls)


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = match[1] if match else platform.machine()
    return f"{os.cpu_count()} cores, {processor}"
