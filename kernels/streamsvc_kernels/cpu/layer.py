"""The operations of a decoder layer in Numba, each as the small task that one thread does at a time.

An absent bias or norm is an empty array, so that every model shares one compiled kernel.
"""

import numpy as np
from numba import int64

from streamsvc_kernels.cpu.numbers import Array, exp, inlined, largest, narrow, serial, widen
from streamsvc_kernels.cpu.simd import CHUNK, add_weighted_rows, dots, prefetch
from streamsvc_kernels.ops import PAGE_SIZE

_ROWS_PER_TASK = 128  # long runs for the prefetcher, and whole cache lines of output for each thread


@serial
def linear_tasks(weight: Array) -> int:
    return -(-len(weight) // _ROWS_PER_TASK)


@serial
def linear(task: int, x: Array, weight: Array, bias: Array, out: Array) -> None:
    """Reads each weight once. A row's result is the same, bit for bit, whatever else is in the batch."""
    first = task * _ROWS_PER_TASK
    last = min(first + _ROWS_PER_TASK, len(weight)) - 1
    quarter = (last - first) // 4 + 1
    for row in range(first, first + quarter):
        # Four distant rows are four streams for the prefetcher. Past the end, the last row is repeated.
        rows = row, min(row + quarter, last), min(row + 2 * quarter, last), min(row + 3 * quarter, last)
        for t in range(0, len(x), 4):
            if t + 1 == len(x):
                _store(out, dots(x, (t,), weight, rows), (t,), rows, bias)
            elif t + 2 == len(x):
                _store(out, dots(x, (t, t + 1), weight, rows), (t, t + 1), rows, bias)
            else:
                tokens = t, t + 1, t + 2, min(t + 3, len(x) - 1)
                _store(out, dots(x, tokens, weight, rows), tokens, rows, bias)


@inlined
def _store(
    out: Array, sums: tuple[float, ...], tokens: tuple[int, ...], rows: tuple[int, ...], bias: Array
) -> None:
    for r in range(4):
        shift = widen(bias[np.uint64(rows[r])]) if len(bias) else np.float32(0)
        for t in range(len(tokens)):
            out[np.uint64(tokens[t]), np.uint64(rows[r])] = narrow(sums[4 * t + r] + shift, out)


@inlined
def _inverse_rms(x: Array, eps: float) -> np.float32:
    squares = np.float32(0)
    for i in range(len(x)):
        squares += widen(x[i]) * widen(x[i])
    return np.float32(1 / np.sqrt(squares / len(x) + eps))


@serial
def add_rms_norm(t: int, x: Array, residual: Array, weight: Array, eps: float, out: Array) -> None:
    added, total, normed = x[t], residual[t], out[t]
    for i in range(len(total)):
        total[i] = narrow(widen(total[i]) + widen(added[i]), total)
    scale = _inverse_rms(total, eps)
    for i in range(len(total)):
        normed[i] = narrow(widen(total[i]) * scale * widen(weight[i]), out)


@inlined
def _rotate(head: Array, norm: Array, eps: float, rotation: Array, out: Array) -> None:
    half = np.uint64(len(head) // 2)
    scale = _inverse_rms(head, eps) if len(norm) else np.float32(1)
    for i in range(half):
        low, high, cos, sin = widen(head[i]), widen(head[half + i]), rotation[i], rotation[half + i]
        if len(norm):
            low, high = low * scale * widen(norm[i]), high * scale * widen(norm[half + i])
        out[i] = narrow(low * cos - high * sin, out)
        out[half + i] = narrow(high * cos + low * sin, out)


@serial
def rope_and_store(
    t: int,
    qkv: Array,
    qk_norm: Array,
    eps: float,
    rotation: Array,
    slot: int,
    keys: Array,
    values: Array,
    q: Array,
) -> None:
    heads, (_, groups, _, size), (page, offset) = q.shape[1], keys.shape, divmod(slot, PAGE_SIZE)
    for h in range(heads + 2 * groups):
        head = qkv[t, h * size : (h + 1) * size]
        if h < heads:
            _rotate(head, qk_norm[0], eps, rotation, q[t, h])
        elif h < heads + groups:
            _rotate(head, qk_norm[1], eps, rotation, keys[page, h - heads, offset])
        else:
            stored = values[page, h - heads - groups, offset]
            for i in range(size):
                stored[i] = head[i]


@serial
def attention(
    task: int,
    q: Array,
    keys: Array,
    values: Array,
    block_tables: Array,
    lengths: Array,
    window: int,
    out: Array,
) -> None:
    """The query heads that share one key-value head of one sequence."""
    _, groups, _, size = keys.shape
    b, group = divmod(task, groups)
    sharing, table, end = q.shape[1] // groups, block_tables[b], int64(lengths[b])
    start, queries = max(0, end - window), q[b]
    first_page, end_page = start // PAGE_SIZE, (end + PAGE_SIZE - 1) // PAGE_SIZE

    scores = np.empty((sharing, end_page * PAGE_SIZE), np.float32)
    for page in range(first_page, end_page):
        # Pages are scattered, so the processor can't guess the next one.
        prefetch(keys[table[min(page + 1, end_page - 1)], group])
        prefetch(values[table[page], group])
        rows = keys[table[page], group]
        for member in range(sharing):
            for r in range(0, PAGE_SIZE, 8):  # whole pages: the scores of unwritten slots are never read
                sums = dots(
                    queries,
                    (group * sharing + member,),
                    rows,
                    (r, r + 1, r + 2, r + 3, r + 4, r + 5, r + 6, r + 7),
                )
                for i in range(8):
                    scores[member, np.uint64(page * PAGE_SIZE + r + i)] = sums[i]
    for member in range(sharing):
        _softmax(scores[member, start:end], np.float32(size**-0.5))

    totals = np.zeros((sharing, size + CHUNK), np.float32)
    for page in range(first_page, end_page):
        low, high = max(start, page * PAGE_SIZE), min(end, (page + 1) * PAGE_SIZE)
        for member in range(sharing):
            add_weighted_rows(
                totals[member], scores[member, low:high], values[table[page], group], low % PAGE_SIZE
            )
    for member in range(sharing):
        for i in range(size):
            out[b, np.uint64(group * sharing + member), i] = narrow(totals[member, i], out)


@inlined
def _softmax(scores: Array, scale: np.float32) -> None:
    top, mass = largest(scores), np.float32(0)
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - top) * scale)
        mass += scores[i]
    inverse = np.float32(1) / mass
    for i in range(len(scores)):
        scores[i] *= inverse


@serial
def silu_mul(t: int, gate_up: Array, out: Array) -> None:
    row = out[t]
    gates, ups = gate_up[t, : len(row)], gate_up[t, len(row) :]
    for i in range(len(row)):
        gate = widen(gates[i])
        row[i] = narrow(gate / (np.float32(1) + exp(-gate)) * widen(ups[i]), out)
