"""The figures that tables and plots take from a `Run`, and their medians and ratios over several rounds."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple

from loadtest.results import Run

# Gives None if the run has no such figure, as when all of its requests failed.
Measure = Callable[[Run], float | None]


def tokens_per_second(run: Run) -> float:
    return run.output_tokens / run.seconds


def goodput(run: Run) -> float:
    return run.good_requests / run.seconds


def latency_measure(name: str, percentile: str) -> Measure:
    """`name` is a field of `Run`, and `percentile` is one of `Latency`."""

    def measure(run: Run) -> float | None:
        latency = getattr(run, name)
        return None if latency is None else getattr(latency, percentile)

    return measure


def median_over(runs: Iterable[Run], measure: Measure) -> float | None:
    values = [value for value in map(measure, runs) if value is not None]
    return median(values) if values else None


class Spread(NamedTuple):
    median: float
    minimum: float
    maximum: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.minimum:.2f} to {self.maximum:.2f})"


def paired_ratio(ours: list[Run], theirs: list[Run], measure: Measure) -> Spread | None:
    """Each ratio is taken within one round, so that a drift in the machine's speed cancels."""
    pairs = zip(map(measure, ours), map(measure, theirs), strict=False)
    ratios = [
        our_value / their_value for our_value, their_value in pairs if our_value is not None and their_value
    ]
    return Spread.of(ratios) if ratios else None
