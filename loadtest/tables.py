"""Turns results into rows of text, which `report` shows in the terminal or as HTML."""

from collections import Counter
from typing import NamedTuple

from loadtest.measures import goodput, latency_measure, median_over, paired_ratio, tokens_per_second
from loadtest.results import Results, Run

# The keys are fields of `Run`.
LATENCY_TITLES = {
    "first_token": "First token",
    "between_tokens": "Between tokens",
    "end_to_end": "End to end",
}

# Warnings that begin alike for this many characters are of one kind, and differ only in their figures.
_WARNING_KIND_CHARACTERS = 20


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(results: Results) -> list[Table]:
    throughput_header = ["Load", "Server", "Requests", "Tokens/s", "Good req/s", "Cached", "Errors"]
    throughput = Table("Throughput", throughput_header, rows=[])
    latencies = Table("Milliseconds: p50 / p95 / p99", ["Load", "Server", *LATENCY_TITLES.values()], rows=[])
    for load in results.loads:
        for server in results.servers:
            if runs := results.runs_of(server, load):
                throughput.rows.append([str(load), server, *_throughput_cells(runs)])
                latencies.rows.append(
                    [str(load), server, *(_latency_cell(runs, name) for name in LATENCY_TITLES)]
                )
    comparisons = [_comparison(results, results.servers[0], other) for other in results.servers[1:]]
    return [throughput, latencies, *comparisons]


def warnings(results: Results) -> list[str]:
    """The latest warning of each kind, for each server and load."""
    latest = {}
    for run in results.runs:
        for text in run.warnings:
            kind = text[:_WARNING_KIND_CHARACTERS]
            latest[run.server, run.load, kind] = f"{run.server}, {run.load}: {text}"
    return list(latest.values())


def _throughput_cells(runs: list[Run]) -> list[str]:
    prompt_tokens = sum(run.prompt_tokens for run in runs)
    cached_share = sum(run.cached_tokens for run in runs) / max(prompt_tokens, 1)
    errors = sum((Counter(run.errors) for run in runs), Counter[str]())
    return [
        str(sum(run.requests for run in runs)),
        _format_number(median_over(runs, tokens_per_second)),
        _format_number(median_over(runs, goodput)),
        f"{cached_share:.0%}",
        ", ".join(f"{count} {kind}" for kind, count in errors.most_common()) or "none",
    ]


def _latency_cell(runs: list[Run], name: str) -> str:
    medians = (median_over(runs, latency_measure(name, percentile)) for percentile in ("p50", "p95", "p99"))
    return " / ".join(map(_format_number, medians))


def _comparison(results: Results, ours: str, theirs: str) -> Table:
    measures = {
        "Tokens/s": tokens_per_second,
        "First token, p50": latency_measure("first_token", "p50"),
        "Between tokens, p50": latency_measure("between_tokens", "p50"),
    }
    rows = []
    for load in results.loads:
        our_runs = results.runs_of(ours, load)
        their_runs = results.runs_of(theirs, load)
        ratios = (paired_ratio(our_runs, their_runs, measure) for measure in measures.values())
        rows.append([str(load), *(str(ratio or "-") for ratio in ratios)])
    return Table(f"{ours} over {theirs}: median ratio (least to most)", ["Load", *measures], rows)


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
