"""Each operation over a whole batch, its tasks shared among threads."""

import numpy as np
from numba import int64, prange

from streamsvc_kernels.cpu import layer, sampling
from streamsvc_kernels.cpu.numbers import Array, narrow, parallel


@parallel
def linear(x: Array, weight: Array, bias: Array, out: Array) -> None:
    for task in prange(layer.linear_tasks(weight)):
        layer.linear(int64(task), x, weight, bias, out)


@parallel
def add_rms_norm(x: Array, residual: Array, weight: Array, eps: float, out: Array) -> None:
    for t in prange(len(x)):
        layer.add_rms_norm(int64(t), x, residual, weight, eps, out)


@parallel
def rope_and_store(
    qkv: Array,
    qk_norm: Array,
    eps: float,
    rotations: Array,
    positions: Array,
    slots: Array,
    keys: Array,
    values: Array,
    q: Array,
) -> None:
    for t in prange(len(qkv)):
        layer.rope_and_store(int64(t), qkv, qk_norm, eps, rotations[positions[t]], slots[t], keys, values, q)


@parallel
def attention(
    q: Array, keys: Array, values: Array, tables: Array, lengths: Array, window: int, out: Array
) -> None:
    for task in prange(len(q) * keys.shape[1]):
        layer.attention(int64(task), q, keys, values, tables, lengths, window, out)


@parallel
def silu_mul(gate_up: Array, out: Array) -> None:
    for t in prange(len(out)):
        layer.silu_mul(int64(t), gate_up, out)


@parallel
def mask_logits(logits: Array, masks: Array) -> None:
    for b in prange(len(logits)):
        for i in range(logits.shape[1]):
            if not (masks[b, i >> 5] >> (i & 31)) & 1:
                logits[b, i] = narrow(np.float32(-np.inf), logits)


@parallel
def sample(
    logits: Array,
    seats: Array,
    positions: Array,
    settings: Array,
    seeds: Array,
    counts: Array,
    bias: Array,
    out: Array,
) -> None:
    for b in prange(len(logits)):
        out[b] = sampling.sample(logits[b], seats[b], positions[b], settings, seeds, counts, bias)
