"""Shows results: in the terminal, or as one HTML file that needs nothing else."""

from html import escape

import msgspec
import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from loadtest.plot import plot
from loadtest.results import Results
from loadtest.tables import LATENCY_TITLES, Table, tables, warnings

_STYLE = """
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; font: 15px/1.5 system-ui; color: #111 }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.5rem .3rem 0; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
svg { max-width: 100% }
.warning { color: #c2410c }
"""


def show(results: Results) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # so that no cell is folded in a file or a pipe
    for title, header, rows in tables(results):
        columns = (rich.table.Column(name, overflow="fold") for name in header)
        table = rich.table.Table(*columns, title=Text(title), title_justify="left", box=rich.box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(Text, row))
        console.print(table)
    for warning in warnings(results):
        console.print(f"Warning: {warning}", style="yellow")


def html(results: Results) -> str:
    target = results.target
    paragraphs = [
        f"Started {results.started}, from a machine with {results.machine}. Seed {results.seed}.",
        f"Workload: {msgspec.json.encode(results.workload).decode()}",
        f"A good request has its first token within {target.first_token:g} ms, and then takes at most"
        f" {target.per_token:g} ms a token. Figures are medians over the rounds.",
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><title>Load test</title>',
            f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style><h1>Load test</h1>',
            *(f"<p>{escape(paragraph)}</p>" for paragraph in paragraphs),
            *(f'<p class="warning">{escape(warning)}</p>' for warning in warnings(results)),
            *map(_html_table, tables(results)),
            "<h2>Latency against throughput</h2>",
            *(plot(results, name, percentile) for name in LATENCY_TITLES for percentile in ("p50", "p99")),
        ]
    )


def _html_table(table: Table) -> str:
    header = _html_row("th", table.header)
    body = "".join(_html_row("td", row) for row in table.rows)
    return f"<h2>{escape(table.title)}</h2><section><table>{header}{body}</table></section>"


def _html_row(tag: str, texts: list[str]) -> str:
    cells = "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
    return f"<tr>{cells}</tr>"
