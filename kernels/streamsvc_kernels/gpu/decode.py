"""Attention for sequences that have one query each (flash-decoding).

Queries and the output are `[B, H, D]`. `softmax.py` describes the cache.

The cost is that of reading the cache. So a program serves all query heads of a KV head from one read, and a
sequence's tokens are cut into splits, so that even a batch of one keeps the whole card reading. The grid is
(KV head, sequence, split). A second kernel merges the splits, with one program for each sequence and head.

A CUDA graph fixes how many splits are launched. Each program works out from the real length how many
are needed, and the rest return at once: their scratch is neither written nor read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels.gpu.softmax import PIPELINE_STAGES, attend, dot_block_size, keys_per_block

# This is a few times as many as a card runs at once, so that a long sequence among short ones is still split.
TARGET_PROGRAMS = 2048
MAX_SPLITS = 32
# A split's length is a multiple of this many tokens. A shorter one would save less than its merge costs.
SPLIT_MULTIPLE = 128


@triton.jit
def _plan_splits(
    length: tl.tensor, window: tl.tensor, splits: tl.tensor, SPLIT_MULTIPLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens in a split, and the number of splits in use: at least 1, at most `splits`."""
    visible = tl.maximum(tl.minimum(length, window), 1)
    split_len = tl.cdiv(visible, splits * SPLIT_MULTIPLE) * SPLIT_MULTIPLE
    return split_len, tl.cdiv(visible, split_len)


@triton.jit(
    do_not_specialize=["table_stride", "window"], do_not_specialize_on_alignment=["block_tables", "lengths"]
)
def decode_attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_tables: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,  # [B, H, splits, D]: each split's output
    log_denominators: tl.tensor,  # [B, H, splits]: log2 of each split's softmax denominator
    table_stride: tl.int32,
    window: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SPLIT_MULTIPLE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # The split is the slowest axis, so the unused ones are scheduled last.
    kv_head = tl.program_id(0)
    sequence = tl.program_id(1).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + sequence)
    split_len, used_splits = _plan_splits(length, window, splits, SPLIT_MULTIPLE)
    if split >= used_splits:
        return

    heads_in_group = tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_D)[None, :]
    rows = sequence * H + kv_head * (H // G) + heads_in_group
    in_bounds = (heads_in_group < H // G)[:, None] & (dims < D)
    queries = tl.load(q + rows[:, None] * D + dims, in_bounds, 0.0)
    positions = tl.zeros_like(heads_in_group) + length - 1
    block_table = block_tables + sequence * table_stride
    start = tl.maximum(length - window, 0) + split * split_len
    end = tl.minimum(start + split_len, length)
    output, log_denominator = attend(
        queries, positions, window, keys, values, block_table, kv_head, start, end, G, D, BLOCK_KEYS
    )

    if used_splits == 1:
        tl.store(out + rows[:, None] * D + dims, output, in_bounds)
    else:
        partial_rows = rows * splits + split
        tl.store(partials + partial_rows[:, None] * D + dims, output, in_bounds)
        tl.store(log_denominators + partial_rows, log_denominator, heads_in_group < H // G)


@triton.jit(do_not_specialize=["splits", "window"], do_not_specialize_on_alignment=["lengths"])
def merge_splits_kernel(
    partials: tl.tensor,
    log_denominators: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    window: tl.int32,
    H: tl.constexpr,
    D: tl.constexpr,
    SPLIT_MULTIPLE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Average one head's partial outputs, each weighted by its share of the softmax denominator."""
    row = tl.program_id(0).to(tl.int64)
    _, used_splits = _plan_splits(tl.load(lengths + row // H), window, splits, SPLIT_MULTIPLE)
    if used_splits == 1:
        return  # a lone split wrote straight to `out`

    dims = tl.arange(0, BLOCK_D)
    partial_rows = row * splits + tl.arange(0, MAX_SPLITS)
    written = tl.arange(0, MAX_SPLITS) < used_splits
    log_denominator = tl.load(log_denominators + partial_rows, written, -float("inf"))
    outputs = tl.load(partials + partial_rows[:, None] * D + dims, written[:, None] & (dims < D), 0.0)
    shares = tl.exp2(log_denominator - tl.max(log_denominator))
    merged = tl.sum(outputs * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + row * D + dims, merged, dims < D)


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, block_tables: Tensor, lengths: Tensor, window: int, out: Tensor
) -> None:
    batch, heads, head_size = q.shape
    kv_heads = keys.shape[1]
    splits = min(triton.cdiv(TARGET_PROGRAMS, max(batch, 1) * kv_heads), MAX_SPLITS)
    partials = q.new_empty(batch, heads, splits, head_size, dtype=torch.float32)
    log_denominators = q.new_empty(batch, heads, splits, dtype=torch.float32)
    shared_constants = {
        "H": heads,
        "D": head_size,
        "SPLIT_MULTIPLE": SPLIT_MULTIPLE,
        "BLOCK_D": dot_block_size(head_size),
    }
    decode_attention_kernel[kv_heads, batch, splits](
        q.contiguous(),
        keys,
        values,
        block_tables,
        lengths,
        out,
        partials,
        log_denominators,
        block_tables.stride(0),
        window,
        G=kv_heads,
        BLOCK_HEADS=dot_block_size(heads // kv_heads),
        BLOCK_KEYS=keys_per_block(q),
        **shared_constants,
        num_stages=PIPELINE_STAGES,
    )
    if splits > 1:
        merge_splits_kernel[(batch * heads,)](
            partials,
            log_denominators,
            lengths,
            out,
            splits,
            window,
            MAX_SPLITS=MAX_SPLITS,
            **shared_constants,
        )
