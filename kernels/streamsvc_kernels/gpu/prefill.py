"""Causal attention for a chunk of new tokens a sequence, over the paged cache (flash attention).

For one KV head, a sequence's queries are laid out as rows of (token, head in the group), and a program
takes a block of rows. The heads of a group then share each read of the cache, and a group of any size
fills its blocks.
"""

import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels.gpu.softmax import MIN_DOT, STAGES, attend, keys_per_block, padded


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
    group: tl.constexpr = H // G
    kv_head, sequence = tl.program_id(0) % G, tl.program_id(1).to(tl.int64)
    # Late rows see the most keys. They go first, so that the launch ends on short programs.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) // G * BLOCK_ROWS
    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    length = tl.load(lengths + sequence)
    if first_row >= query_len * group:
        return

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens, heads = rows // group, kv_head * group + rows % group
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = ((query_start + tokens).to(tl.int64) * H + heads)[:, None] * D + dims
    inside = (tokens < query_len)[:, None] & (dims < D)
    queries = tl.load(q + offsets, inside, 0.0)

    prefix = length - query_len
    table = block_tables + sequence * table_stride
    start = tl.maximum(prefix + first_row // group - window + 1, 0)
    end = tl.minimum(prefix + (first_row + BLOCK_ROWS - 1) // group + 1, length)
    output, _ = attend(
        queries, prefix + tokens, window, keys, values, table, kv_head, start, end, G, D, BLOCK_KEYS
    )
    tl.store(out + offsets, output, inside)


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
    _, heads, size = q.shape
    groups = keys.shape[1]
    # The output block lives in registers, in float32, so wide heads get fewer rows.
    rows = MIN_DOT if q.element_size() == 4 else 128 if size <= 128 else 64
    blocks = triton.cdiv(max_query_len * (heads // groups), rows)
    prefill_attention_kernel[blocks * groups, lengths.shape[0]](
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
        G=groups,
        D=size,
        BLOCK_ROWS=rows,
        BLOCK_KEYS=keys_per_block(q),
        BLOCK_D=padded(size),
        num_warps=8 if rows == 128 else 4,
        num_stages=STAGES,
    )
