"""Paged attention, for decoding and prefill alike. A page of keys is a panel, like those of a weight.

The queries that share a key-value head are numbered by token and then by head, and are cut into tiles.
"""

import numpy as np
from numba import int64

from streamsvc_kernels.cpu import tiles
from streamsvc_kernels.cpu.numbers import Array, exp, inlined, largest, narrow, serial
from streamsvc_kernels.cpu.simd import CHUNK
from streamsvc_kernels.cpu.tiles import BAND, TILE
from streamsvc_kernels.ops import PAGE_SIZE


@serial
def plan(query_starts: Array, heads: int, groups: int) -> Array:
    """The tasks, each a sequence, a key-value head, and the first and end of a tile of queries."""
    sharing, count = heads // groups, 0
    tasks = np.empty((groups * (query_starts[-1] * sharing // TILE + len(query_starts)), 4), np.int64)
    for b in range(len(query_starts) - 1):
        end = query_starts[b + 1] * sharing
        for group in range(groups):
            for first in range(query_starts[b] * sharing, end, TILE):
                tasks[count, 0], tasks[count, 1] = b, group
                tasks[count, 2], tasks[count, 3] = first, min(first + TILE, end)
                count += 1
    return tasks[:count]


@serial
def attend(
    task: Array,
    q: Array,
    keys: Array,
    values: Array,
    block_tables: Array,
    positions: Array,
    window: int,
    staging: Array,
    out: Array,
) -> None:
    (b, group, first, stop), (_, groups, _, size) = task, keys.shape
    sharing, count = q.shape[1] // groups, stop - first
    width, queries, area = (
        tiles.width_for(count),
        np.empty((count, size), q.dtype),
        np.empty(TILE * size, staging.dtype),
    )
    for t in range(count):
        token, member = divmod(first + t, sharing)
        for i in range(size):
            queries[t, i] = q[token, group * sharing + member, i]
    tiles.stage(queries, area)

    # What any of the tile's queries sees. Pages are scattered, so the next ones are asked for by name.
    start = max(0, positions[first // sharing] + 1 - window)
    end = int64(positions[(stop - 1) // sharing]) + 1
    pages = -(-end // PAGE_SIZE)
    at, scores = (
        np.empty(pages + 2 * BAND, np.int64),
        np.empty((width, (pages + BAND) * PAGE_SIZE), np.float32),
    )
    for page in range(start // PAGE_SIZE, len(at)):
        at[page] = (block_tables[b, min(page, pages - 1)] * groups + group) * PAGE_SIZE * size
    for page in range(
        start // PAGE_SIZE, pages, BAND
    ):  # whole pages: an unwritten slot's score is never read
        now, later = (at[page], at[page + 1], at[page + 2]), (at[page + 3], at[page + 4], at[page + 5])
        if page + BAND >= pages:
            p, shift = (
                start // PAGE_SIZE,
                (int64(values.ctypes.data) - int64(keys.ctypes.data)) // keys.itemsize,
            )
            later = at[p] + shift, at[p + 1] + shift, at[p + 2] + shift  # the first values
        tiles.tile_times_panels(area, keys, scores, width, now, later, CHUNK, page * PAGE_SIZE)

    masses, sums = np.empty(count, np.float32), np.empty((width, size + CHUNK), np.float32)
    for t in range(count):
        own_end = positions[(first + t) // sharing] + 1
        own_start, row = max(0, own_end - window), scores[t]
        masses[t] = _exponentiate(row[own_start:own_end], np.float32(size**-0.5))
        row[start:own_start] = 0
        row[own_end:end] = 0
    tiles.weigh_values(scores, values, at, sums, width, start, end)
    for t in range(count):
        token, member = divmod(first + t, sharing)
        head, inverse = out[token, group * sharing + member], np.float32(1) / masses[t]
        for i in range(size):
            head[i] = narrow(sums[t, i] * inverse, out)


@inlined
def _exponentiate(scores: Array, scale: np.float32) -> np.float32:
    """The numerators of a softmax, in place, and their sum."""
    top, mass = largest(scores), np.float32(0)
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - top) * scale)
        mass += scores[i]
    return mass
