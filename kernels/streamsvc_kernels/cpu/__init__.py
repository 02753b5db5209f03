"""`ops.Ops` for processors: Numba kernels where memory is the limit, oneDNN where arithmetic is.

Both read the same row-major weights, so a model is held once.
"""

import numba
import torch
import torch.nn.functional as F
from torch import Tensor

from streamsvc_kernels.cpu import batched
from streamsvc_kernels.cpu.numbers import Array, as_array
from streamsvc_kernels.ops import PAGE_SIZE, SamplingState

MAX_NUMBA_ROWS = 64  # beyond this, oneDNN's blocked products are the faster

# Without bfloat16 arithmetic, torch's 16-bit products are far slower than widening the weights first.
_FAST_TYPES = {torch.float32, *([torch.bfloat16] if torch.cpu._is_avx512_bf16_supported() else [])}

# This also starts Numba's threads, which a kernel loaded from the disk cache takes for granted.
numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


def or_empty(tensor: Tensor | None, like: Tensor, *shape: int) -> Array:
    return as_array(like.new_empty(*shape, 0) if tensor is None else tensor)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) <= MAX_NUMBA_ROWS:
        out = x.new_empty(len(x), len(weight))
        batched.linear(as_array(x), as_array(weight), or_empty(bias, x), as_array(out))
        return out
    if x.dtype in _FAST_TYPES:
        return F.linear(x, weight, bias)
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x)
    batched.add_rms_norm(as_array(x), as_array(residual), as_array(weight), eps, as_array(out))
    return out


def rope_and_store(
    qkv: Tensor,
    qk_norm: Tensor | None,
    eps: float,
    rotations: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    _, groups, _, size = keys.shape
    q = qkv.new_empty(len(qkv), qkv.shape[1] // size - 2 * groups, size)
    rest = map(as_array, (rotations, positions, slot_mapping, keys, values, q))
    batched.rope_and_store(as_array(qkv), or_empty(qk_norm, qkv, 2), eps, *rest)
    return q


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, block_tables: Tensor, lengths: Tensor, window: int, out: Tensor
) -> None:
    batched.attention(*map(as_array, (q, keys, values, block_tables, lengths)), window, as_array(out))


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
    """Gathers each sequence's pages for torch's tiled attention, which wants `[1, heads, tokens, D]`."""
    dtype = q.dtype if q.dtype in _FAST_TYPES else torch.float32
    starts = query_starts.tolist()
    for table, length, start, end in zip(block_tables, lengths.tolist(), starts, starts[1:], strict=False):
        pages, count = table[: -(-length // PAGE_SIZE)], end - start
        k, v = (
            cache.index_select(0, pages).transpose(0, 1).flatten(1, 2)[None, :, :length].to(dtype)
            for cache in (keys, values)
        )
        mask = None
        if count < length or window < length:
            mask = torch.full((count, length), -torch.inf, dtype=dtype).triu_(length - count + 1)
            if window < length:
                mask += torch.full_like(mask, -torch.inf).tril_(length - count - window)
        queries = q[None, start:end].transpose(1, 2).to(dtype)
        attended = F.scaled_dot_product_attention(
            queries, k, v, mask, is_causal=mask is None, enable_gqa=True
        )
        out[start:end] = attended[0].transpose(0, 1)


def silu_mul(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    batched.silu_mul(as_array(gate_up), as_array(out))
    return out


def mask_logits(logits: Tensor, masks: Tensor) -> None:
    batched.mask_logits(as_array(logits), as_array(masks))


def sample(logits: Tensor, seats: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int32)
    batched.sample(*map(as_array, (logits, seats, positions, *state, tokens)))
    return tokens
