"""Draws latency against throughput as SVG: a line for each server, through a point for each load."""

import math
from html import escape
from typing import NamedTuple

from loadtest.measures import Measure, latency_measure, median_over, tokens_per_second
from loadtest.results import Results
from loadtest.tables import LATENCY_TITLES

_WIDTH, _HEIGHT = 560, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 490, 52, 292  # the edges of the area inside the axes
_COLOURS = ("#0b7a69", "#c2410c", "#4f46e5", "#a21caf")


class _Point(NamedTuple):
    throughput: float
    latency: float
    label: str


class _Axes(NamedTuple):
    """Each axis runs from 0 to its last tick."""

    throughput_ticks: list[float]
    latency_ticks: list[float]

    def x(self, throughput: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * throughput / self.throughput_ticks[-1]

    def y(self, latency: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * latency / self.latency_ticks[-1]


def plot(results: Results, latency_name: str, percentile: str) -> str:
    latency = latency_measure(latency_name, percentile)
    points_by_server = {server: _points(results, server, latency) for server in results.servers}
    all_points = [point for points in points_by_server.values() for point in points]
    axes = _Axes(
        throughput_ticks=_ticks([point.throughput for point in all_points]),
        latency_ticks=_ticks([point.latency for point in all_points]),
    )

    title = f"{LATENCY_TITLES[latency_name]}, {percentile} (ms)"
    attributes = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" style="font: 12px sans-serif"'
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>',
        f"<title>{title} against throughput</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(12, 22, title, "start", "#111"),
        *_draw_axes(axes),
    ]
    for index, (server, points) in enumerate(points_by_server.items()):
        elements += _draw_server(index, server, points, axes)
    return "\n".join([*elements, "</svg>\n"])


def _points(results: Results, server: str, measure: Measure) -> list[_Point]:
    points = []
    for load in results.loads:
        runs = results.runs_of(server, load)
        latency = median_over(runs, measure)
        if latency is not None:
            throughput = median_over(runs, tokens_per_second) or 0
            points.append(_Point(throughput, latency, label=str(load)))
    return points


def _ticks(values: list[float]) -> list[float]:
    """About five round numbers, from 0 to at least the largest value."""
    largest = max(values, default=0) or 1
    rough_step = largest / 5
    power_of_ten = 10 ** math.floor(math.log10(rough_step))
    step = next(power_of_ten * factor for factor in (1, 2, 5, 10) if power_of_ten * factor >= rough_step)
    return [step * n for n in range(math.ceil(largest / step) + 1)]


def _draw_axes(axes: _Axes) -> list[str]:
    elements = [_text(_WIDTH / 2, _HEIGHT - 10, "Output tokens a second")]
    for tick in axes.throughput_ticks:
        elements.append(_text(axes.x(tick), _BOTTOM + 18, f"{tick:,g}"))
    for tick in axes.latency_ticks:
        y = axes.y(tick)
        elements.append(f'<path d="M{_LEFT} {y:.0f}H{_RIGHT}" stroke="#ddd"/>')
        elements.append(_text(_LEFT - 8, y + 4, f"{tick:,g}", "end"))
    return elements


def _draw_server(index: int, server: str, points: list[_Point], axes: _Axes) -> list[str]:
    """A server's entry in the legend, its line, and its labelled points."""
    colour = _COLOURS[index % len(_COLOURS)]
    positions = [(axes.x(point.throughput), axes.y(point.latency)) for point in points]
    path = " ".join(f"{x:.0f},{y:.0f}" for x, y in positions)
    elements = [
        _text(_WIDTH - 12, 22 + 15 * index, f"● {server}", "end", colour),
        f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>',
    ]
    for point, (x, y) in zip(points, positions, strict=True):
        elements.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{colour}"/>')
        # Two servers' labels go on opposite sides of their points, so that they don't overlap.
        if index == 0:
            elements.append(_text(x + 6, y + 14, point.label, "start", colour))
        else:
            elements.append(_text(x - 6, y - 7, point.label, "end", colour))
    return elements


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#555") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
