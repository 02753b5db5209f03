"""Every operation of `ops.Ops` in plain torch: written to be read, and to check the other two."""

import torch
import torch.nn.functional as F
from torch import Tensor

from streamsvc_kernels.constants import PAGE_SIZE
from streamsvc_kernels.matrix import FloatMatrix, Matrix
from streamsvc_kernels.ops import KVCache, SamplingState, Sequences


def embed(tokens: Tensor, table: Matrix, dtype: torch.dtype) -> Tensor:
    return table.select(tokens).to(dtype)


def linear(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    if isinstance(weight, FloatMatrix):
        return F.linear(x, weight.dense(), bias)
    out = torch.cat([F.linear(x, part.to(x.dtype)) for part in weight.dense_parts()], dim=-1)
    return out if bias is None else out + bias


def select_rows(x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(0, indices)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        residual += update
    return _rms_norm(residual, weight, eps).to(residual.dtype)


def _rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    cos, sin = rotations.chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def rope_and_store(
    qkv: Tensor,
    qk_norm: Tensor | None,
    eps: float,
    rotations: Tensor | None,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: KVCache,
) -> Tensor:
    _, kv_heads, _, head_size = cache.keys.shape
    heads = qkv.view(len(qkv), -1, head_size)
    q, k, v = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if qk_norm is not None:
        q = _rms_norm(q, qk_norm[0], eps)
        k = _rms_norm(k, qk_norm[1], eps)
    if rotations is not None:
        q = _rotate(q, rotations[positions, None])
        k = _rotate(k, rotations[positions, None])
    pages = slot_mapping // PAGE_SIZE
    offsets = slot_mapping % PAGE_SIZE
    cache.keys[pages, :, offsets] = k.to(cache.keys.dtype)
    cache.values[pages, :, offsets] = v.to(cache.values.dtype)
    return q.to(qkv.dtype).flatten(1)


def attention(q: Tensor, cache: KVCache, sequences: Sequences[Tensor]) -> Tensor:
    q = q.unflatten(1, (-1, cache.keys.shape[-1]))  # [T, H, D]
    out = torch.empty_like(q)
    starts = sequences.query_starts.tolist()
    for index, length in enumerate(sequences.lengths.tolist()):
        start, end = starts[index : index + 2]
        key_positions = torch.arange(length, device=q.device)
        query_positions = key_positions[start - end :]
        pages = sequences.block_tables[index, key_positions // PAGE_SIZE]
        offsets = key_positions % PAGE_SIZE
        distance = query_positions[:, None] - key_positions
        out[start:end] = F.scaled_dot_product_attention(
            q[start:end].float().transpose(0, 1),
            cache.keys[pages, :, offsets].float().transpose(0, 1),
            cache.values[pages, :, offsets].float().transpose(0, 1),
            attn_mask=(distance >= 0) & (distance < cache.window),
            enable_gqa=True,
        ).transpose(0, 1)
    return out.flatten(1)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def mask_logits(logits: Tensor, masks: Tensor) -> None:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    logits.masked_fill_((masks[:, tokens // 32] >> tokens % 32) & 1 == 0, -torch.inf)


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on the low half of an int64."""
    x = x & 0xFFFFFFFF
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return x ^ (x >> 16)


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """`[B, V]` noise. All three implementations hash alike, so they draw the same tokens."""
    key = _mix(_mix(_mix(seeds) + (seeds >> 32)) + positions)
    tokens = torch.arange(vocab_size, device=seeds.device)
    bits = _mix(_mix(tokens + 0x9E3779B9) ^ key[:, None]) >> 9
    return -torch.log(-torch.log((bits.float() + 0.5) / 2**23))


def sample(logits: Tensor, request_indices: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
    settings = state.settings[request_indices].T.unsqueeze(-1)  # each is [B, 1]
    temperature, top_k, top_p, min_p, presence, frequency, repetition, adjusted = settings
    logits = logits.float()
    counts = state.counts[request_indices]
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    penalty = frequency * (counts // 2) + presence * (counts > 1)
    changed = torch.where(counts > 0, damped, logits) - penalty + state.bias[request_indices]
    logits = torch.where(adjusted != 0, changed, logits)

    scores = (logits - logits.amax(-1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)
    ranked = scores.sort(descending=True).values
    vocab_size = logits.shape[-1]
    kth = ranked.gather(-1, torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long() - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).double().softmax(-1)
    outside = (ranked < kth) | ((mass.cumsum(-1) - mass >= top_p) & (top_p < 1) & (ranked < 0))
    floor = torch.maximum(ranked.masked_fill(outside, 0).amin(-1, keepdim=True), min_p.log())

    noise = gumbel_noise(state.seeds[request_indices], positions, vocab_size) * (temperature > 0)
    tokens: Tensor = (scores + noise).masked_fill(scores < floor, -torch.inf).argmax(-1).int()
    state.counts[request_indices, tokens] += 2
    return tokens
