"""Kernels over a matrix in `matrix.Layout.PANELS`, which they get as `[panels, elements of a panel]`."""

import numpy as np

from streamsvc_kernels.constants import BAND_PANELS, PANEL_ROWS
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.scalars import TARGET, Array, inlined, is_bfloat16, jit, widen
from streamsvc_kernels.cpu.compiled.tiles import PAIR_ELEMENTS, SINGLE_PASS_ROWS, TILE_ROWS, multiply_band

# The next band of weights is prefetched during this many tiles of tokens. With fewer, the
# multiplication waits for memory. With more, the prefetch instructions slow it down.
_PREFETCH_TILES = 4

# So few tokens that each weight is read once leave the loop waiting for memory. An AVX2 processor then
# does best with a prefetch only a few lines ahead, which leaves the rest to its own prefetcher.
_STREAMING_ROWS = SINGLE_PASS_ROWS if TARGET.lanes == 8 else 0
_STREAMING_DISTANCE = 4 * PAIR_ELEMENTS


@jit
def linear(
    task: Task, out: Array, x: Array, panels: Array, bias: Array, first: int, end: int, scratch: Array
) -> None:
    """A task multiplies a tile of tokens by a band of weights.

    The matrix gives the outputs from `first` to `end`. `bias` has all outputs, or is empty.

    Consecutive tasks share a band, so it comes from memory once and then from the cache. A band has one
    panel from each third of the matrix. So a thread that goes from band to band reads three unbroken
    streams, and memory serves three faster than one.
    """
    band, tile, first_token, tokens = locate(task)
    bands = len(panels) // BAND_PANELS
    panel_size = panels.shape[1]
    starts = (band * panel_size, (bands + band) * panel_size, (2 * bands + band) * panel_size)
    distance, stride = _prefetch_plan(task.rows, tile, panel_size)
    prefetched = (starts[0] + distance, starts[1] + distance, starts[2] + distance)
    sums = scratch[task.thread]
    multiply_band(sums, 0, x[first_token:], tokens, panels, starts, prefetched, stride)
    write_band(out[first_token:], tokens, sums, band, bands, bias, first, end)


@inlined
def locate(task: Task) -> tuple[int, int, int, int]:
    """A task's band and tile, and the tile's first token and its number of tokens."""
    tiles = -(-task.rows // TILE_ROWS)
    band, tile = divmod(task.number, tiles)
    first_token = tile * task.rows // tiles  # tiles are as even as can be, since small ones are slow
    return band, tile, first_token, (tile + 1) * task.rows // tiles - first_token


@inlined
def write_band(
    out: Array, tokens: int, sums: Array, band: int, bands: int, bias: Array, first: int, end: int
) -> None:
    for third in range(BAND_PANELS):
        first_output = first + (third * bands + band) * PANEL_ROWS
        shifts = bias[first_output:]
        for token in range(tokens):
            panel_sums = sums[token, third * PANEL_ROWS :]
            row = out[token, first_output:]
            for i in range(min(PANEL_ROWS, end - first_output)):
                row[i] = panel_sums[i] + (shifts[i] if len(bias) else np.float32(0))


@inlined
def _prefetch_plan(rows: int, tile: int, panel_size: int) -> tuple[int, int]:
    """How far ahead of each panel's start to prefetch, and how far to move on for each pair of columns."""
    if rows <= _STREAMING_ROWS:
        return _STREAMING_DISTANCE, PAIR_ELEMENTS
    prefetching_tiles = min(-(-rows // TILE_ROWS), _PREFETCH_TILES)
    if tile >= prefetching_tiles:
        return 0, 0
    return panel_size + tile * panel_size // prefetching_tiles, -(-PAIR_ELEMENTS // prefetching_tiles)


@jit
def embed(task: Task, out: Array, tokens: Array, panels: Array, width: int) -> None:
    """A task copies one token's row of the matrix."""
    panel, row = divmod(tokens[task.number], PANEL_ROWS)
    for column in range(width):
        out[task.number, column] = widen(panels[panel, index_in_panel(panels, row, column)])


@inlined
def index_in_panel(panels: Array, row: int, column: int) -> int:
    lane_columns = 2 if is_bfloat16(panels) else 1
    return (column // lane_columns * PANEL_ROWS + row) * lane_columns + column % lane_columns
