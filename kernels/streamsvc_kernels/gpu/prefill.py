"""Causal attention for each sequence's chunk of new tokens, over the paged cache (flash attention).

Queries and the output are `[T, H, D]`, where sequence `b` has the tokens from `query_starts[b]` on.
`softmax.py` describes the cache.

A *group* is the query heads that share one KV head. For each KV head, a sequence's queries are numbered as
rows of (token, head in the group), and a program takes BLOCK_ROWS of them. The heads of a group then share
each read of the cache, and a group of any size fills its blocks. The grid is (block and KV head, sequence).
"""

import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels.gpu.softmax import (
    MIN_DOT_SIZE,
    PIPELINE_STAGES,
    attend,
    dot_block_size,
    keys_per_block,
)


@triton.jit(
    do_not_specialize=["table_stride", "window"],
    do_not_specialize_on_alignment=["block_tables", "lengths", "query_starts"],
)
def prefill_attention_kernel(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_tables: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    table_stride: tl.int32,
    window: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    group_size: tl.constexpr = H // G
    kv_head = tl.program_id(0) % G
    sequence = tl.program_id(1).to(tl.int64)
    # Late rows see the most keys. They go first, so that the launch ends on short programs.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) // G * BLOCK_ROWS
    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    length = tl.load(lengths + sequence)
    if first_row >= query_len * group_size:
        return

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens = rows // group_size
    heads = kv_head * group_size + rows % group_size
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = ((query_start + tokens).to(tl.int64) * H + heads)[:, None] * D + dims
    in_bounds = (tokens < query_len)[:, None] & (dims < D)
    queries = tl.load(q + offsets, in_bounds, 0.0)

    prefix_len = length - query_len  # the tokens that were cached before this chunk
    block_table = block_tables + sequence * table_stride
    # From the first key that the first row sees, to the last key that the last row sees.
    start = tl.maximum(prefix_len + first_row // group_size - window + 1, 0)
    end = tl.minimum(prefix_len + (first_row + BLOCK_ROWS - 1) // group_size + 1, length)
    positions = prefix_len + tokens
    output, _ = attend(
        queries, positions, window, keys, values, block_table, kv_head, start, end, G, D, BLOCK_KEYS
    )
    tl.store(out + offsets, output, in_bounds)


def _rows_per_block(q: Tensor) -> int:
    """A block's output stays in registers, in float32, so wide heads get fewer rows."""
    if q.element_size() == 4:
        return MIN_DOT_SIZE
    return 128 if q.shape[-1] <= 128 else 64


def prefill_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    max_query_len: int,
    window: int,
    out: Tensor,
) -> None:
    _, heads, head_size = q.shape
    kv_heads = keys.shape[1]
    rows = _rows_per_block(q)
    blocks = triton.cdiv(max_query_len * (heads // kv_heads), rows)
    prefill_attention_kernel[blocks * kv_heads, lengths.shape[0]](
        q.contiguous(),
        keys,
        values,
        block_tables,
        lengths,
        query_starts,
        out,
        block_tables.stride(0),
        window,
        H=heads,
        G=kv_heads,
        D=head_size,
        BLOCK_ROWS=rows,
        BLOCK_KEYS=keys_per_block(q),
        BLOCK_D=dot_block_size(head_size),
        num_warps=8 if rows == 128 else 4,
        num_stages=PIPELINE_STAGES,
    )
