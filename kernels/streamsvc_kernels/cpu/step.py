"""A whole decode step, from the last tokens to the next, as one compiled call.

It computes what the engine's runner and decoder do with `ops.Ops`. Streaming the weights empties the
processor's caches, so even a few dozen calls from Python would cost a small model a tenth of its speed.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from streamsvc_kernels.cpu import layer, sampling
from streamsvc_kernels.cpu.numbers import Array, parallel, serial
from streamsvc_kernels.cpu.team import TASK, claim, join, new_board
from streamsvc_kernels.ops import PAGE_SIZE


class Step(NamedTuple):
    # The model. What belongs to layers is stacked.
    embedding: Array
    attention_norm: Array
    qkv: Array
    qkv_bias: Array
    qk_norm: Array
    output: Array
    output_bias: Array
    mlp_norm: Array
    gate_up: Array
    gate_up_bias: Array
    down: Array
    down_bias: Array
    norm: Array
    head: Array
    rotations: Array
    windows: Array
    eps: float
    # What outlives the step, by page or by seat.
    cache: Array
    block_tables: Array
    last_tokens: Array
    settings: Array
    seeds: Array
    counts: Array
    bias: Array
    # By row of the batch: a seat, position and slot in; logits and a token out.
    rows: Array
    logits: Array
    tokens: Array


@serial
def run(step: Step, size: int, draws: int, threads: int) -> None:
    """Allocates the activations and lets the threads loose. Tokens are drawn for the first `draws` rows."""
    s, dtype, hidden = step, step.embedding.dtype, step.embedding.shape[1]
    x, residual = np.empty((size, hidden), dtype), np.zeros((size, hidden), dtype)
    tables, lengths = np.empty((size, s.block_tables.shape[1]), np.int32), np.empty(size, np.int32)
    for t in range(size):
        seat, position, slot = s.rows[t]
        s.block_tables[seat, position // PAGE_SIZE] = slot // PAGE_SIZE
        for page in range(position // PAGE_SIZE + 1):
            tables[t, page] = s.block_tables[seat, page]
        for i in range(hidden):
            x[t, i] = s.embedding[s.last_tokens[seat], i]
        lengths[t] = position + 1
    head_size = s.cache.shape[-1]
    q = np.empty((size, s.output.shape[2] // head_size, head_size), dtype)
    qkv, gate_up = np.empty((size, s.qkv.shape[1]), dtype), np.empty((size, s.gate_up.shape[1]), dtype)
    inner = np.empty((size, s.down.shape[2]), dtype)
    _in_parallel(
        threads,
        step,
        draws,
        new_board(),
        (x, residual, np.empty_like(x), qkv, q, np.empty_like(q), gate_up, inner, tables, lengths),
    )


@parallel
def _in_parallel(threads: int, step: Step, draws: int, board: Array, activations: tuple[Array, ...]) -> None:
    for _ in prange(threads):
        _work(step, draws, board, activations)


@serial
def _project(board: Array, own: Array, x: Array, weight: Array, bias: Array, out: Array) -> None:
    while claim(board, own, layer.linear_tasks(weight)):
        layer.linear(own[TASK], x, weight, bias, out)


@serial
def _work(s: Step, draws: int, board: Array, activations: tuple[Array, ...]) -> None:
    """One thread's program. Each `while` is a stage."""
    x, residual, normed, qkv, q, attended, gate_up, inner, tables, lengths = activations
    own, size = join(board), len(x)
    for n in range(len(s.cache)):
        keys, values = s.cache[n, 0], s.cache[n, 1]
        while claim(board, own, size):
            layer.add_rms_norm(own[TASK], x, residual, s.attention_norm[n], s.eps, normed)
        _project(board, own, normed, s.qkv[n], s.qkv_bias[n], qkv)
        while claim(board, own, size):
            _, position, slot = s.rows[own[TASK]]
            layer.rope_and_store(
                own[TASK], qkv, s.qk_norm[n], s.eps, s.rotations[position], slot, keys, values, q
            )
        while claim(board, own, size * keys.shape[1]):
            layer.attention(own[TASK], q, keys, values, tables, lengths, s.windows[n], attended)
        _project(board, own, attended.reshape(size, -1), s.output[n], s.output_bias[n], x)
        while claim(board, own, size):
            layer.add_rms_norm(own[TASK], x, residual, s.mlp_norm[n], s.eps, normed)
        _project(board, own, normed, s.gate_up[n], s.gate_up_bias[n], gate_up)
        while claim(board, own, size):
            layer.silu_mul(own[TASK], gate_up, inner)
        _project(board, own, inner, s.down[n], s.down_bias[n], x)
    while claim(board, own, size):
        layer.add_rms_norm(own[TASK], x, residual, s.norm, s.eps, normed)
    _project(board, own, normed, s.head, s.norm[:0], s.logits)
    while claim(board, own, draws):
        t = own[TASK]
        seat, position, _ = s.rows[t]
        s.tokens[t] = sampling.sample(s.logits[t], seat, position, s.settings, s.seeds, s.counts, s.bias)
        s.last_tokens[seat] = s.tokens[t]
