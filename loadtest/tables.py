"""Results as rows of text, for the terminal and the HTML report alike."""

from collections import Counter
from typing import NamedTuple

from loadtest.results import Results, goodput, latency, ratio, tokens_a_second, typical

LATENCIES = {"first_token": "First token", "between_tokens": "Between tokens", "end_to_end": "End to end"}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def tables(results: Results) -> list[Table]:
    rates = Table(
        "Throughput", ["Load", "Server", "Requests", "Tokens/s", "Good req/s", "Cached", "Errors"], []
    )
    times = Table("Milliseconds: p50 / p95 / p99", ["Load", "Server", *LATENCIES.values()], [])
    for load in results.loads:
        for server in results.servers:
            if not (runs := results.rounds(server, load)):
                continue
            errors = sum((Counter(run.errors) for run in runs), Counter[str]())
            cached = sum(run.cached_tokens for run in runs) / max(sum(run.prompt_tokens for run in runs), 1)
            speeds = (number(typical(runs, measure)) for measure in (tokens_a_second, goodput))
            kinds = ", ".join(f"{count} {kind}" for kind, count in errors.most_common())
            count = sum(run.requests for run in runs)
            rates.rows.append([str(load), server, str(count), *speeds, f"{cached:.0%}", kinds or "none"])
            cells = (
                [number(typical(runs, latency(name, p))) for p in ("p50", "p95", "p99")] for name in LATENCIES
            )
            times.rows.append([str(load), server, *map(" / ".join, cells)])
    return [rates, times, *(_ratios(results, rival) for rival in results.servers[1:])]


def _ratios(results: Results, rival: str) -> Table:
    ours, rows = results.servers[0], []
    measures = tokens_a_second, latency("first_token", "p50"), latency("between_tokens", "p50")
    for load in results.loads:
        pair = results.rounds(ours, load), results.rounds(rival, load)
        rows.append([str(load), *(str(ratio(*pair, measure) or "-") for measure in measures)])
    header = ["Load", "Tokens/s", "First token, p50", "Between tokens, p50"]
    return Table(f"{ours} over {rival}: median ratio (least to most)", header, rows)


def warnings(results: Results) -> list[str]:
    found = {(run.server, run.load, text[:20]): text for run in results.runs for text in run.warnings}
    return [f"{server}, {load}: {text}" for (server, load, _), text in found.items()]
