"""Attention for a whole step: `decode.py` for the sequences that decode, and `prefill.py` for prompt chunks.

The decoding sequences come first in the batch. Each kernel writes its own rows of one `[T, H, D]` output.
"""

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
        prefill_attention(
            q,
            keys,
            values,
            block_tables[decodes:],
            lengths[decodes:],
            query_starts[decodes:],
            max_query_len,
            window,
            out,
        )
    return out.flatten(1)
