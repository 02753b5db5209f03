"""Attention for one query a sequence (flash-decoding).

The cost is that of reading the cache. So a program serves all query heads of a KV head from one read,
and a sequence is cut into splits, so that even a batch of one keeps the whole card reading. A second
kernel merges the splits.

A CUDA graph fixes how many splits are launched. Each program works out from the real length how many
are needed, and the rest return at once: their scratch is neither written nor read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels.gpu.softmax import STAGES, attend, keys_per_block, padded

# A few times what a card runs at once, so that one long sequence among short ones is still divided.
TARGET_PROGRAMS = 2048
MAX_SPLITS = 32
GRAIN = 128  # a split is a multiple of this many tokens: a shorter one would not repay its merge


@triton.jit
def _divide(
    length: tl.tensor, window: tl.tensor, splits: tl.tensor, GRAIN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens in a split, and the number of splits in use: at least 1, at most `splits`."""
    visible = tl.maximum(tl.minimum(length, window), 1)
    span = tl.cdiv(visible, splits * GRAIN) * GRAIN
    return span, tl.cdiv(visible, span)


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
    partials: tl.tensor,  # [B, H, splits, D]
    log_totals: tl.tensor,  # [B, H, splits]
    table_stride: tl.int32,
    window: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # The split is the slowest axis, so the unused ones are scheduled last.
    kv_head, sequence, split = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + sequence)
    span, used = _divide(length, window, splits, GRAIN)
    if split >= used:
        return

    members = tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_D)[None, :]
    rows = sequence * H + kv_head * (H // G) + members
    inside = (members < H // G)[:, None] & (dims < D)
    queries = tl.load(q + rows[:, None] * D + dims, inside, 0.0)
    positions = tl.zeros_like(members) + length - 1
    table = block_tables + sequence * table_stride
    start = tl.maximum(length - window, 0) + split * span
    end = tl.minimum(start + span, length)
    output, log_total = attend(
        queries, positions, window, keys, values, table, kv_head, start, end, G, D, BLOCK_KEYS
    )

    if used == 1:
        tl.store(out + rows[:, None] * D + dims, output, inside)
    else:
        parts = rows * splits + split
        tl.store(partials + parts[:, None] * D + dims, output, inside)
        tl.store(log_totals + parts, log_total, members < H // G)


@triton.jit(do_not_specialize=["splits", "window"], do_not_specialize_on_alignment=["lengths"])
def merge_splits_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    window: tl.int32,
    H: tl.constexpr,
    D: tl.constexpr,
    GRAIN: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Average one head's partial outputs, each weighted by its share of the softmax denominator."""
    row = tl.program_id(0).to(tl.int64)
    _, used = _divide(tl.load(lengths + row // H), window, splits, GRAIN)
    if used == 1:
        return  # a lone split wrote straight to `out`

    dims = tl.arange(0, BLOCK_D)
    parts = row * splits + tl.arange(0, MAX_SPLITS)
    written = tl.arange(0, MAX_SPLITS) < used
    log_total = tl.load(log_totals + parts, written, -float("inf"))
    outputs = tl.load(partials + parts[:, None] * D + dims, written[:, None] & (dims < D), 0.0)
    shares = tl.exp2(log_total - tl.max(log_total))
    tl.store(out + row * D + dims, tl.sum(outputs * shares[:, None], 0) / tl.sum(shares), dims < D)


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, block_tables: Tensor, lengths: Tensor, window: int, out: Tensor
) -> None:
    batch, heads, size = q.shape
    groups = keys.shape[1]
    splits = min(triton.cdiv(TARGET_PROGRAMS, max(batch, 1) * groups), MAX_SPLITS)
    partials = q.new_empty(batch, heads, splits, size, dtype=torch.float32)
    log_totals = q.new_empty(batch, heads, splits, dtype=torch.float32)
    sizes = {"H": heads, "D": size, "GRAIN": GRAIN, "BLOCK_D": padded(size)}
    decode_attention_kernel[groups, batch, splits](
        q.contiguous(),
        keys,
        values,
        block_tables,
        lengths,
        out,
        partials,
        log_totals,
        block_tables.stride(0),
        window,
        G=groups,
        BLOCK_HEADS=padded(heads // groups),
        BLOCK_KEYS=keys_per_block(q),
        **sizes,
        num_stages=STAGES,
    )
    if splits > 1:
        merge_splits_kernel[(batch * heads,)](
            partials, log_totals, lengths, out, splits, window, MAX_SPLITS=MAX_SPLITS, **sizes
        )
