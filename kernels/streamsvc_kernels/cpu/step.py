"""A whole step as one compiled call: any batch up to its logits, or a decode step up to its tokens.

It computes what the engine's runner and decoder do with `ops.Ops`. Streaming the weights empties the
processor's caches, so even a few dozen calls from Python would cost a small model a tenth of its speed.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from streamsvc_kernels.cpu import attention, layer, product, sampling
from streamsvc_kernels.cpu.numbers import Array, inlined, parallel, serial
from streamsvc_kernels.cpu.team import TASK, claim, join, new_board, restart_runs
from streamsvc_kernels.cpu.tiles import TILE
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
    staging: Array  # only its type matters


class Batch(NamedTuple):
    tokens: Array
    positions: Array
    slots: Array
    block_tables: Array
    query_starts: Array  # [sequences + 1]
    wanted: Array  # the tokens whose logits are


def decode(step: Step, size: int, draws: int, threads: int) -> None:
    """Run the first `size` of `step.rows`, and draw tokens for the first `draws`."""
    run(
        step, Batch._make(_decode_batch(step.rows, size, step.block_tables, step.last_tokens)), draws, threads
    )


@serial
def _decode_batch(rows: Array, size: int, block_tables: Array, last_tokens: Array) -> tuple[Array, ...]:
    tokens, positions, slots = np.empty((3, size), np.int32)
    tables, starts = np.empty((size, block_tables.shape[1]), np.int32), np.zeros(size + 1, np.int32)
    for t in range(size):
        seat, positions[t], slots[t] = rows[t]
        block_tables[seat, positions[t] // PAGE_SIZE] = slots[t] // PAGE_SIZE
        for page in range(positions[t] // PAGE_SIZE + 1):
            tables[t, page] = block_tables[seat, page]
        tokens[t], starts[t + 1] = last_tokens[seat], t + 1
    return tokens, positions, slots, tables, starts, starts[:size]


@parallel
def run(step: Step, batch: Batch, draws: int, threads: int) -> None:
    """Calls nest as little as they can from here, since Numba compiles a callee anew into each caller."""
    board, scratch = new_board(threads), _allocate(step, batch)
    for _ in prange(threads):
        _work(threads, step, batch, draws, board, scratch)


@serial
def _allocate(step: Step, batch: Batch) -> tuple[Array, ...]:
    s, size, dtype, hidden = step, len(batch.tokens), step.embedding.dtype, step.embedding.shape[1]
    x, residual = np.empty((size, hidden), dtype), np.zeros((size, hidden), dtype)
    for t in range(size):
        product.copy_row(s.embedding, batch.tokens[t], x[t])
    _, _, _, groups, _, head_size = s.cache.shape
    q = np.empty((size, s.output.shape[2] // head_size, head_size), dtype)
    qkv, gate_up = np.empty((size, s.qkv.shape[1]), dtype), np.empty((size, s.gate_up.shape[1]), dtype)
    inner = np.empty((size, s.down.shape[2]), dtype)
    widest = max(hidden, s.output.shape[2], s.down.shape[2])
    staged = np.empty((product.tile_count(x), TILE * widest), s.staging.dtype)
    tasks = attention.plan(batch.query_starts, q.shape[1], groups)
    return x, residual, np.empty_like(x), qkv, q, np.empty_like(q), gate_up, inner, staged, tasks


@serial
def _project(team: tuple[Array, Array, int, Array], x: Array, weight: Array, bias: Array, out: Array) -> None:
    board, own, threads, staged = team
    while claim(board, own, product.tile_count(x)):
        product.stage(own[TASK], x, staged)
        if own[TASK] == 0:
            restart_runs(board)
    while claim(board, own, threads):
        product.multiply(own[TASK], threads, board, x, staged, weight, bias, out)


@inlined
def _share(own: Array, shares: int, size: int) -> range:
    return range(own[TASK] * size // shares, (own[TASK] + 1) * size // shares)


@serial
def _work(threads: int, s: Step, batch: Batch, draws: int, board: Array, scratch: tuple[Array, ...]) -> None:
    """One thread's program. Each `while` is a stage."""
    x, residual, normed, qkv, q, attended, gate_up, inner, staged, tasks = scratch
    own, size, tables, positions = join(board), len(x), batch.block_tables, batch.positions
    team, shares = (board, own, threads, staged), min(size, 2 * threads)
    for n in range(len(s.cache)):
        keys, values = s.cache[n, 0], s.cache[n, 1]
        while claim(board, own, shares):
            for t in _share(own, shares, size):
                layer.add_rms_norm(t, x, residual, s.attention_norm[n], s.eps, normed)
        _project(team, normed, s.qkv[n], s.qkv_bias[n], qkv)
        while claim(board, own, shares):
            for t in _share(own, shares, size):
                rotation = s.rotations[positions[t]]
                layer.rope_and_store(t, qkv, s.qk_norm[n], s.eps, rotation, batch.slots[t], keys, values, q)
        while claim(board, own, len(tasks)):
            attention.attend(
                tasks[own[TASK]], q, keys, values, tables, positions, s.windows[n], s.staging, attended
            )
        _project(team, attended.reshape(size, -1), s.output[n], s.output_bias[n], x)
        while claim(board, own, shares):
            for t in _share(own, shares, size):
                layer.add_rms_norm(t, x, residual, s.mlp_norm[n], s.eps, normed)
        _project(team, normed, s.gate_up[n], s.gate_up_bias[n], gate_up)
        while claim(board, own, shares):
            for t in _share(own, shares, size):
                layer.silu_mul(t, gate_up, inner)
        _project(team, inner, s.down[n], s.down_bias[n], x)
    while claim(board, own, len(batch.wanted)):
        row, t = own[TASK], batch.wanted[own[TASK]]
        layer.add_rms_norm(0, x[t:], residual[t:], s.norm, s.eps, normed[row:])
    if len(batch.wanted):
        _project(team, normed[: len(batch.wanted)], s.head, s.norm[:0], s.logits)
    while claim(board, own, draws):
        t = own[TASK]
        seat, position, _ = s.rows[t]
        s.tokens[t] = sampling.sample(s.logits[t], seat, position, s.settings, s.seeds, s.counts, s.bias)
        s.last_tokens[seat] = s.tokens[t]
