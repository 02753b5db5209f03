"""The operations of a decoder layer that take one token at a time.

An absent bias or norm is an empty array, so that every model shares one compiled kernel.
"""

import numpy as np

from streamsvc_kernels.cpu.numbers import Array, exp, inlined, narrow, serial, widen
from streamsvc_kernels.cpu.product import place_in_panel
from streamsvc_kernels.ops import PAGE_SIZE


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
    key = np.empty(size, keys.dtype)
    for h in range(heads + 2 * groups):
        head = qkv[t, h * size : (h + 1) * size]
        if h < heads:
            _rotate(head, qk_norm[0], eps, rotation, q[t, h])
        elif h < heads + groups:
            _rotate(head, qk_norm[1], eps, rotation, key)
            panel = keys[page, h - heads].reshape(-1)
            for i in range(size):
                panel[np.uint64(place_in_panel(keys, offset, i))] = key[i]
        else:
            stored = values[page, h - heads - groups, offset]
            for i in range(size):
                stored[i] = head[i]


@serial
def silu_mul(t: int, gate_up: Array, out: Array) -> None:
    row = out[t]
    gates, ups = gate_up[t, : len(row)], gate_up[t, len(row) :]
    for i in range(len(row)):
        gate = widen(gates[i])
        row[i] = narrow(gate / (np.float32(1) + exp(-gate)) * widen(ups[i]), out)
