"""`ops.Ops` for processors, in Numba. `step` runs the same kernels with no Python between them."""

import numba
import torch
from torch import Tensor

from streamsvc_kernels.cpu import batched
from streamsvc_kernels.cpu.numbers import Array, as_array
from streamsvc_kernels.cpu.tiles import staging_like
from streamsvc_kernels.ops import SamplingState

PACKED = True

# This also starts Numba's threads, which a kernel loaded from the disk cache takes for granted.
numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


def or_empty(tensor: Tensor | None, like: Tensor, *shape: int) -> Array:
    return as_array(like.new_empty(*shape, 0) if tensor is None else tensor)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out, tokens, threads = x.new_empty(len(x), len(weight)), as_array(x), numba.get_num_threads()
    batched.linear(tokens, staging_like(tokens), as_array(weight), or_empty(bias, x), as_array(out), threads)
    return out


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
    prefill_attention(q, keys, values, block_tables, lengths, torch.arange(len(q) + 1).int(), 1, window, out)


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
    positions = torch.arange(len(q)).int() + (lengths - query_starts[1:]).repeat_interleave(
        query_starts.diff()
    )
    arrays = map(as_array, (q, keys, values, block_tables, positions, query_starts))
    batched.attend(*arrays, window, staging_like(as_array(q)), as_array(out))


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
