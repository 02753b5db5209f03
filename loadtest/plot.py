"""Latency against throughput, as SVG: a line for each server, through a point for each load."""

import math
from html import escape

from loadtest.results import Results, latency, tokens_a_second, typical
from loadtest.tables import LATENCIES

_WIDTH, _HEIGHT = 560, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 490, 52, 292
_COLOURS = ("#0b7a69", "#c2410c", "#4f46e5", "#a21caf")


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to at least `largest`."""
    rough = (largest or 1) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * n for n in range(math.ceil((largest or 1) / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#555") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def plot(results: Results, name: str, percentile: str) -> str:
    lines: dict[str, list[tuple[float, float, str]]] = {server: [] for server in results.servers}
    for server, points in lines.items():
        for load in results.loads:
            runs = results.rounds(server, load)
            if (wait := typical(runs, latency(name, percentile))) is not None:
                points.append((typical(runs, tokens_a_second) or 0, wait, str(load)))
    across = _ticks(max((rate for points in lines.values() for rate, _, _ in points), default=0))
    up = _ticks(max((wait for points in lines.values() for _, wait, _ in points), default=0))

    def at(rate: float, wait: float) -> tuple[float, float]:
        return _LEFT + (_RIGHT - _LEFT) * rate / across[-1], _BOTTOM - (_BOTTOM - _TOP) * wait / up[-1]

    title = f"{LATENCIES[name]}, {percentile} (ms)"
    parts = [f"<title>{title} against throughput</title>", '<rect width="100%" height="100%" fill="#fff"/>']
    parts += [
        _text(12, 22, title, "start", "#111"),
        _text(_WIDTH / 2, _HEIGHT - 10, "Output tokens a second"),
    ]
    parts += [_text(at(tick, 0)[0], _BOTTOM + 18, f"{tick:,g}") for tick in across]
    for tick in up:
        y = at(0, tick)[1]
        parts += [
            f'<path d="M{_LEFT} {y:.0f}H{_RIGHT}" stroke="#ddd"/>',
            _text(_LEFT - 8, y + 4, f"{tick:,g}", "end"),
        ]
    for index, (server, points) in enumerate(lines.items()):
        colour, places = _COLOURS[index % len(_COLOURS)], [at(rate, wait) for rate, wait, _ in points]
        path = " ".join(f"{x:.0f},{y:.0f}" for x, y in places)
        parts.append(_text(_WIDTH - 12, 22 + 15 * index, f"● {server}", "end", colour))
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for (x, y), (*_, label) in zip(places, points, strict=True):
            parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
            place = (x - 6, y - 7, label, "end") if index else (x + 6, y + 14, label, "start")
            parts.append(_text(*place, colour))
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" style="font: 12px sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
