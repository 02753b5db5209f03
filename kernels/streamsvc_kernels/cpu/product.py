"""`x @ weight.T + bias` for a weight in `panels`, at any number of tokens, and rows of such a matrix."""

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from streamsvc_kernels import panels
from streamsvc_kernels.cpu import tiles
from streamsvc_kernels.cpu.numbers import Array, inlined, is_bfloat16, narrow, serial, widen
from streamsvc_kernels.cpu.simd import CHUNK
from streamsvc_kernels.cpu.team import next_unit
from streamsvc_kernels.cpu.tiles import BAND, TILE
from streamsvc_kernels.panels import PANEL

_BAND_ROWS = BAND * PANEL
_FETCHING = 4  # units. Fewer would wait for memory, and more would spend their time asking.
_RUNS_HELPED = 3  # a thread's own included

_packed_rows = register_jitable(panels.packed_rows)


@inlined
def tile_count(x: Array) -> int:
    return -(-len(x) // TILE)


@inlined
def stage(tile: int, x: Array, staged: Array) -> None:
    tiles.stage(x[tile * TILE : (tile + 1) * TILE], staged[tile])


@serial
def multiply(
    task: int, runs: int, board: Array, x: Array, staged: Array, weight: Array, bias: Array, out: Array
) -> None:
    """A unit is a band of rows times a tile of tokens."""
    packed, passes, sums = (
        _packed_rows(*weight.shape),
        tile_count(x),
        np.empty((TILE, _BAND_ROWS), np.float32),
    )
    bands = -(-packed // _BAND_ROWS)
    for helped in range(min(runs, _RUNS_HELPED)):
        run = (task + helped) % runs
        first, end = run * bands // runs, (run + 1) * bands // runs
        unit = next_unit(board, run)
        while unit < (end - first) * passes:
            band, tile = first + unit // passes, unit % passes
            tokens, row = min(TILE, len(x) - tile * TILE), band * _BAND_ROWS
            _unit(weight, band, band + 1 == end, staged, tile, passes, tokens, sums)
            for t in range(tokens):
                _store(sums, t, bias, out, tile * TILE + t, row, min(_BAND_ROWS, packed - row))
            unit = next_unit(board, run)
    for row in range(packed + task, len(weight), runs):
        for t in range(len(x)):
            sums[0, 0] = _dot(x[t], weight[row])
            _store(sums, 0, bias, out, t, row, 1)


@inlined
def _unit(
    weight: Array, band: int, ends_run: bool, staged: Array, tile: int, passes: int, tokens: int, sums: Array
) -> None:
    """A band's first units each fetch a part of the next band."""
    panel, fetching = PANEL * weight.shape[1], min(passes, _FETCHING)
    a, last = band * BAND * panel, (len(weight) // PANEL - 1) * panel  # which stands in for any beyond it
    b, c = min(a + panel, last), min(a + 2 * panel, last)
    ahead = 16 * CHUNK if ends_run else BAND * panel + tile * panel // fetching
    pace = 0 if tile >= fetching else CHUNK if ends_run else -(-CHUNK // fetching)
    later = a + ahead, b + ahead, c + ahead
    tiles.tile_times_panels(staged[tile], weight, sums, tiles.width_for(tokens), (a, b, c), later, pace, 0)


@inlined
def _store(sums: Array, t: int, bias: Array, out: Array, token: int, row: int, count: int) -> None:
    for i in range(uint64(count)):
        shift = widen(bias[uint64(row) + i]) if len(bias) else np.float32(0)
        out[uint64(token), uint64(row) + i] = narrow(sums[uint64(t), i] + shift, out)


@inlined
def _dot(a: Array, b: Array) -> np.float32:
    total = np.float32(0)
    for i in range(len(a)):
        total += widen(a[i]) * widen(b[i])
    return total


@inlined
def place_in_panel(matrix: Array, row: int, column: int) -> int:
    lane = 2 if is_bfloat16(matrix) else 1
    return (column // lane * PANEL + row) * lane + column % lane


@serial
def copy_row(matrix: Array, row: int, out: Array) -> None:
    """`panels.rows`, for one row."""
    panel, packed = matrix.reshape(-1)[(row - row % PANEL) * len(out) :], row < _packed_rows(*matrix.shape)
    for i in range(len(out)):
        out[i] = panel[place_in_panel(matrix, row % PANEL, i)] if packed else matrix[row, i]
