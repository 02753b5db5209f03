"""Each operation over a whole batch, its tasks shared among threads."""

import numpy as np
from numba import int64, prange

from streamsvc_kernels.cpu import attention, layer, product, sampling
from streamsvc_kernels.cpu.numbers import Array, narrow, parallel
from streamsvc_kernels.cpu.team import new_board
from streamsvc_kernels.cpu.tiles import TILE


@parallel
def linear(x: Array, staging: Array, weight: Array, bias: Array, out: Array, threads: int) -> None:
    staged = np.empty((product.tile_count(x), TILE * x.shape[1]), staging.dtype)
    for tile in prange(len(staged)):
        product.stage(int64(tile), x, staged)
    board = new_board(threads)
    for task in prange(threads):
        product.multiply(int64(task), threads, board, x, staged, weight, bias, out)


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
def attend(
    q: Array,
    keys: Array,
    values: Array,
    tables: Array,
    positions: Array,
    starts: Array,
    window: int,
    staging: Array,
    out: Array,
) -> None:
    tasks = attention.plan(starts, q.shape[1], keys.shape[1])
    for task in prange(len(tasks)):
        attention.attend(tasks[task], q, keys, values, tables, positions, window, staging, out)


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
