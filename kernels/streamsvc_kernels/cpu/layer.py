"""The Numba kernels of a decoder layer, and all layers of a decode step in one call.

They follow `ops.Ops`, on arrays. An absent bias or norm is an empty array, so that every model shares
one compiled kernel.
"""

import numpy as np
from numba import prange

from streamsvc_kernels.cpu.numbers import Array, exp, narrow, parallel, serial, widen
from streamsvc_kernels.cpu.simd import CHUNK, add_weighted_rows, dots
from streamsvc_kernels.ops import PAGE_SIZE


@parallel
def linear(x: Array, weight: Array, bias: Array) -> Array:
    """Reads each weight once. A row's result is the same, bit for bit, whatever else is in the batch."""
    out = np.empty((len(x), len(weight)), x.dtype)
    quarter = (len(weight) + 3) // 4
    for i in prange(quarter):
        # Four distant rows are four streams for the prefetcher. Past the end, the last row is repeated.
        row, last = np.int64(i), len(weight) - 1
        rows = row, min(row + quarter, last), min(row + 2 * quarter, last), min(row + 3 * quarter, last)
        for t in range(0, len(x), 4):
            if t + 1 == len(x):
                _store(out, dots(x, (t,), weight, rows), (t,), rows, bias)
            elif t + 2 == len(x):
                _store(out, dots(x, (t, t + 1), weight, rows), (t, t + 1), rows, bias)
            else:
                tokens = t, t + 1, t + 2, min(t + 3, len(x) - 1)
                _store(out, dots(x, tokens, weight, rows), tokens, rows, bias)
    return out


@serial
def _store(
    out: Array, sums: tuple[float, ...], tokens: tuple[int, ...], rows: tuple[int, ...], bias: Array
) -> None:
    for r in range(4):
        shift = widen(bias[np.uint64(rows[r])]) if len(bias) else np.float32(0)
        for t in range(len(tokens)):
            out[np.uint64(tokens[t]), np.uint64(rows[r])] = narrow(sums[4 * t + r] + shift, out)


@serial
def _inverse_rms(x: Array, eps: float) -> np.float32:
    squares = np.float32(0)
    for i in range(len(x)):
        squares += widen(x[i]) * widen(x[i])
    return np.float32(1 / np.sqrt(squares / len(x) + eps))


@serial
def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float) -> Array:
    out = np.empty_like(x)
    for t in range(len(x)):
        for i in range(len(weight)):
            residual[t, i] = narrow(widen(residual[t, i]) + widen(x[t, i]), residual)
        scale = _inverse_rms(residual[t], eps)
        for i in range(len(weight)):
            out[t, i] = narrow(widen(residual[t, i]) * scale * widen(weight[i]), out)
    return out


@serial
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
    qkv: Array,
    qk_norm: Array,
    eps: float,
    rotations: Array,
    positions: Array,
    slot_mapping: Array,
    keys: Array,
    values: Array,
) -> Array:
    _, groups, _, size = keys.shape
    heads = qkv.reshape(len(qkv), -1, size)
    q = np.empty((len(qkv), heads.shape[1] - 2 * groups, size), qkv.dtype)
    for t in range(len(qkv)):
        rotation, (page, offset) = rotations[positions[t]], divmod(slot_mapping[t], PAGE_SIZE)
        for h in range(q.shape[1]):
            _rotate(heads[t, h], qk_norm[0], eps, rotation, q[t, h])
        for g in range(groups):
            _rotate(heads[t, g - 2 * groups], qk_norm[1], eps, rotation, keys[page, g, offset])
            for i in range(size):
                values[page, g, offset, i] = heads[t, g - groups, i]
    return q


@serial
def _attend(
    q: Array, query: int, keys: Array, values: Array, pages: Array, start: int, end: int, out: Array
) -> None:
    """One head of one sequence. All are matrices of width D; `pages` holds each page's first row."""
    first_page, end_page = start // PAGE_SIZE, (end + PAGE_SIZE - 1) // PAGE_SIZE
    scores = np.empty(end_page * PAGE_SIZE, np.float32)
    for page in range(first_page, end_page):
        for offset in range(0, PAGE_SIZE, 8):  # whole pages: the scores of unwritten slots are never read
            r = pages[page] + offset
            sums = dots(q, (query,), keys, (r, r + 1, r + 2, r + 3, r + 4, r + 5, r + 6, r + 7))
            for i in range(8):
                scores[np.uint64(page * PAGE_SIZE + offset + i)] = sums[i]

    seen, size = scores[start:end], q.shape[1]
    top, scale, mass = np.float32(-np.inf), np.float32(size**-0.5), np.float32(0)
    for i in range(len(seen)):
        top = max(top, seen[i])
    for i in range(len(seen)):
        seen[i] = exp((seen[i] - top) * scale)
        mass += seen[i]

    total = np.zeros(size + CHUNK, np.float32)
    for page in range(first_page, end_page):
        low, high = max(start, page * PAGE_SIZE), min(end, (page + 1) * PAGE_SIZE)
        add_weighted_rows(total, scores[low:high], values, pages[page] + low % PAGE_SIZE)
    for i in range(size):
        out[query, i] = narrow(total[i] / mass, out)


@serial
def _first_rows(table: Array, length: int, group: int, groups: int) -> Array:
    rows = np.empty((length + PAGE_SIZE - 1) // PAGE_SIZE, np.int64)
    for i in range(len(rows)):
        rows[i] = (table[i] * groups + group) * PAGE_SIZE
    return rows


@parallel
def decode_attention(
    q: Array, keys: Array, values: Array, block_tables: Array, lengths: Array, window: int, out: Array
) -> None:
    batch, heads, size = q.shape
    groups = keys.shape[1]
    queries, results = q.reshape(-1, size), out.reshape(-1, size)
    key_rows, value_rows = keys.reshape(-1, size), values.reshape(-1, size)
    sharing = heads // groups
    for task in prange(batch * heads):
        # Threads split by key-value head first, so each gets its share of the long sequences.
        group, rest = divmod(np.int64(task), batch * sharing)
        b, member = divmod(rest, sharing)
        end = np.int64(lengths[b])
        pages = _first_rows(block_tables[b], end, group, groups)
        query = b * heads + group * sharing + member
        _attend(queries, query, key_rows, value_rows, pages, max(0, end - window), end, results)


@serial
def silu_mul(gate_up: Array) -> Array:
    inner = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), inner), gate_up.dtype)
    for t in range(len(out)):
        gates, ups, row = gate_up[t, :inner], gate_up[t, inner:], out[t]
        for i in range(inner):
            gate = widen(gates[i])
            row[i] = narrow(gate / (np.float32(1) + exp(-gate)) * widen(ups[i]), out)
    return out


@serial
def decode_layers(
    x: Array,
    residual: Array,
    weights: tuple[Array, ...],
    eps: float,
    rotations: Array,
    windows: Array,
    cache: Array,
    positions: Array,
    slot_mapping: Array,
    block_tables: Array,
    lengths: Array,
) -> Array:
    """The decoder's loop over layers. From Python, its hundreds of calls would slow a small model."""
    norm, qkv, qkv_bias, qk_norm, output, output_bias, mlp_norm, gate_up, gate_up_bias, down, down_bias = (
        weights
    )
    for n in range(len(cache)):
        keys, values = cache[n, 0], cache[n, 1]
        x = linear(add_rms_norm(x, residual, norm[n], eps), qkv[n], qkv_bias[n])
        q = rope_and_store(x, qk_norm[n], eps, rotations, positions, slot_mapping, keys, values)
        attended = np.empty_like(q)
        decode_attention(q, keys, values, block_tables, lengths, windows[n], attended)
        x = linear(attended.reshape(len(q), -1), output[n], output_bias[n])
        x = linear(add_rms_norm(x, residual, mlp_norm[n], eps), gate_up[n], gate_up_bias[n])
        x = linear(silu_mul(x), down[n], down_bias[n])
    return x
