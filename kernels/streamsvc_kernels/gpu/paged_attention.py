"""Attention for a whole step: one kernel for the sequences that decode, and another for prompt chunks."""

from torch import Tensor

from streamsvc_kernels.gpu.decode import decode_attention
from streamsvc_kernels.gpu.prefill import prefill_attention
from streamsvc_kernels.ops import KVCache, Sequences


def attention(q: Tensor, cache: KVCache, sequences: Sequences[Tensor]) -> Tensor:
    keys, values, window = cache
    block_tables, lengths, query_starts, decodes, max_query_len = sequences
    q = q.unflatten(1, (-1, keys.shape[-1]))  # [T, H, D]
    out = q.new_empty(q.shape)
    if decodes:
        decode_attention(
            q[:decodes], keys, values, block_tables[:decodes], lengths[:decodes], window, out[:decodes]
        )
    if decodes < len(lengths):
        chunks = block_tables[decodes:], lengths[decodes:], query_starts[decodes:]
        prefill_attention(q, keys, values, *chunks, max_query_len, window, out)
    return out.flatten(1)
