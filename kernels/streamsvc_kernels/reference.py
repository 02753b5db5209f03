"""Every operation of `ops.Ops` in plain torch: written to be read, and to check the other two."""

import torch
import torch.nn.functional as F
from torch import Tensor

from streamsvc_kernels.ops import PAGE_SIZE, SamplingState

PACKED = False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    residual += x
    return _rms_norm(residual, weight, eps).to(x.dtype)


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
    heads = qkv.view(len(qkv), -1, size)
    q, k, v = heads[:, : -2 * groups], heads[:, -2 * groups : -groups], heads[:, -groups:]
    if qk_norm is not None:
        q, k = _rms_norm(q, qk_norm[0], eps), _rms_norm(k, qk_norm[1], eps)
    cos, sin = rotations[positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    pages, offsets = slot_mapping // PAGE_SIZE, slot_mapping % PAGE_SIZE
    keys[pages, :, offsets] = rotate(k).to(keys.dtype)
    values[pages, :, offsets] = v.to(values.dtype)
    return rotate(q).to(qkv.dtype)


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, block_tables: Tensor, lengths: Tensor, window: int, out: Tensor
) -> None:
    prefill_attention(q, keys, values, block_tables, lengths, torch.arange(len(q) + 1), 1, window, out)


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
    starts = query_starts.tolist()
    for table, length, start, end in zip(block_tables, lengths.tolist(), starts, starts[1:], strict=False):
        seen = torch.arange(length, device=q.device)
        pages, offsets = table[seen // PAGE_SIZE], seen % PAGE_SIZE
        distance = seen[start - end :, None] - seen
        out[start:end] = F.scaled_dot_product_attention(
            q[start:end].float().transpose(0, 1),
            keys[pages, :, offsets].float().transpose(0, 1),
            values[pages, :, offsets].float().transpose(0, 1),
            attn_mask=(distance >= 0) & (distance < window),
            enable_gqa=True,
        ).transpose(0, 1)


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


def sample(logits: Tensor, seats: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
    temperature, top_k, top_p, min_p, presence, frequency, repetition, adjusted = state.settings[
        seats
    ].T.unsqueeze(-1)
    logits, counts = logits.float(), state.counts[seats]
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    penalty = frequency * (counts // 2) + presence * (counts > 1)
    changed = torch.where(counts > 0, damped, logits) - penalty + state.bias[seats]
    logits = torch.where(adjusted != 0, changed, logits)

    scores = (logits - logits.amax(-1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)
    ranked = scores.sort(descending=True).values
    vocab_size = logits.shape[-1]
    kth = ranked.gather(-1, torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long() - 1)
    mass = ranked.masked_fill(ranked < kth, -torch.inf).double().softmax(-1)
    outside = (ranked < kth) | ((mass.cumsum(-1) - mass >= top_p) & (top_p < 1) & (ranked < 0))
    floor = torch.maximum(ranked.masked_fill(outside, 0).amin(-1, keepdim=True), min_p.log())

    noise = gumbel_noise(state.seeds[seats], positions, vocab_size) * (temperature > 0)
    tokens: Tensor = (scores + noise).masked_fill(scores < floor, -torch.inf).argmax(-1).int()
    state.counts[seats, tokens] += 2
    return tokens
