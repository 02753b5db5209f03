"""Paged attention, for decoding and prefill alike. `rope` describes how pages are stored.

A task takes one key-value head and a few consecutive tokens of a sequence. Its queries are those tokens'
heads in the group that shares the key-value head, numbered by token and then by head. It computes all
their scores, then the softmax, then the weighted sum of the values.
"""

import numpy as np
from numba import int64, uint64

from streamsvc_kernels.constants import BAND_PANELS, PAGE_SIZE
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.scalars import Array, exp, inlined, is_bfloat16, jit, largest, narrow
from streamsvc_kernels.cpu.compiled.simd import LANES
from streamsvc_kernels.cpu.compiled.tiles import (
    PAIR_ELEMENTS,
    TILE_ROWS,
    VALUE_CHUNK,
    add_weighted_values,
    multiply_band,
)


@jit
def attend(
    task: Task,
    out: Array,
    q: Array,
    keys: Array,  # [pages, G, PAGE_SIZE * D]
    values: Array,  # [pages, G, PAGE_SIZE, D]
    window: int,
    block_tables: Array,
    lengths: Array,
    query_starts: Array,
    group_size: int,
    queries_scratch: Array,
    scores_scratch: Array,
    totals_scratch: Array,
    sums_scratch: Array,
) -> None:
    """There is a task for each key-value head and token. Those of a run's first token do all of the run."""
    kv_head, first_token = divmod(task.number, task.rows)
    sequence = 0
    while query_starts[sequence + 1] <= first_token:
        sequence += 1
    tokens_per_task = queries_scratch.shape[1] // group_size
    if (first_token - query_starts[sequence]) % tokens_per_task:
        return
    tokens_left = query_starts[sequence + 1] - first_token
    tokens = min(tokens_per_task, tokens_left)
    first_position = int64(lengths[sequence]) - tokens_left

    # The keys that any of the queries sees.
    start = max(first_position + 1 - window, 0)
    end = first_position + tokens
    block_table = block_tables[sequence, : -(-end // PAGE_SIZE)]

    size = values.shape[3]
    count = tokens * group_size
    queries = queries_scratch[task.thread, :count]
    scores = scores_scratch[task.thread, :count]
    totals = totals_scratch[task.thread]
    sums = sums_scratch[task.thread, :count]

    for query in range(count):
        token, member = divmod(query, group_size)
        head = q[first_token + token, (kv_head * group_size + member) * size :]
        for i in range(size):
            queries[query, i] = head[i]
    _compute_scores(scores, queries, keys, values, block_table, kv_head, start)

    for query in range(count):
        own_end = first_position + query // group_size + 1
        own_start = max(own_end - window, 0)
        totals[query] = _exponentiate(scores[query, own_start:own_end], np.float32(1 / np.sqrt(size)))
        scores[query, start:own_start] = 0
        scores[query, own_end:end] = 0
    _weigh_values(sums, scores, values, block_table, kv_head, start, end)

    for query in range(count):
        token, member = divmod(query, group_size)
        head = out[first_token + token, (kv_head * group_size + member) * size :]
        scale = np.float32(1) / totals[query]
        for i in range(size):
            head[i] = narrow(sums[query, uint64(_index_in_sums(values, i))] * scale, out)


@inlined
def _compute_scores(
    scores: Array, queries: Array, keys: Array, values: Array, block_table: Array, kv_head: int, start: int
) -> None:
    """For whole pages, three at a time. An unwritten slot gets a score too, which is never read."""
    first_page = start // PAGE_SIZE
    for page in range(first_page, len(block_table), BAND_PANELS):
        band = _band_offsets(keys, block_table, kv_head, page, 0)
        # Pages are scattered in memory, so the processor can't guess the next ones. After the last keys
        # come the first values, whose offsets are counted from the keys here.
        if page + BAND_PANELS < len(block_table):
            upcoming = _band_offsets(keys, block_table, kv_head, page + BAND_PANELS, 0)
        else:
            to_values = (int64(values.ctypes.data) - int64(keys.ctypes.data)) // keys.itemsize
            upcoming = _band_offsets(keys, block_table, kv_head, first_page, to_values)
        for first in range(0, len(queries), TILE_ROWS):
            rows = min(len(queries) - first, TILE_ROWS)
            stride = PAIR_ELEMENTS if first == 0 else 0
            multiply_band(
                scores[first:], page * PAGE_SIZE, queries[first:], rows, keys, band, upcoming, stride
            )


@inlined
def _band_offsets(
    keys: Array, block_table: Array, kv_head: int, page: int, base: int
) -> tuple[int, int, int]:
    """Where three of a sequence's pages begin, in elements. Its last page stands in for any beyond it."""
    _, kv_heads, page_elements = keys.shape
    last = len(block_table) - 1
    head_start = base + kv_head * page_elements
    return (
        head_start + block_table[min(page, last)] * kv_heads * page_elements,
        head_start + block_table[min(page + 1, last)] * kv_heads * page_elements,
        head_start + block_table[min(page + 2, last)] * kv_heads * page_elements,
    )


@inlined
def _exponentiate(scores: Array, scale: np.float32) -> np.float32:
    """Turn scores into the numerators of a softmax, and return their sum."""
    top = largest(scores)
    total = np.float32(0)
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - top) * scale)
        total += scores[i]
    return total


@inlined
def _weigh_values(
    sums: Array, weights: Array, values: Array, block_table: Array, kv_head: int, start: int, end: int
) -> None:
    """Only written slots are read. Any other may hold NaN, which a weight of zero would not cancel."""
    sums[:] = 0
    for page in range(start // PAGE_SIZE, len(block_table)):
        page_start = page * PAGE_SIZE
        first_key = max(start, page_start)
        visible = values[block_table[page], kv_head, first_key - page_start : end - page_start]
        upcoming = values[block_table[min(page + BAND_PANELS, len(block_table) - 1)], kv_head]
        for first in range(0, len(sums), TILE_ROWS):
            rows = min(len(sums) - first, TILE_ROWS)
            add_weighted_values(sums[first:], weights[first:], rows, first_key, visible, upcoming)


@inlined
def _index_in_sums(values: Array, element: int) -> int:
    """Where `add_weighted_values` keeps the sum of this element of the values."""
    if not is_bfloat16(values):
        return element
    in_chunk = element % VALUE_CHUNK
    return element - in_chunk + in_chunk // 2 + in_chunk % 2 * LANES
