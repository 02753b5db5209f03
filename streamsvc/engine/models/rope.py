"""The table of rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from streamsvc.engine.models.config import Rope


def rotation_table(rope: Rope, head_size: int, positions: int) -> Tensor:
    """`[positions, head_size]` float32: each position's cosines, then its sines."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
    slowed = _slowed_share(rope, frequencies)
    frequencies = frequencies * (1 - slowed) + frequencies / rope.factor * slowed
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * _magnitude(rope)


def _slowed_share(rope: Rope, frequencies: Tensor) -> Tensor | float:
    """Every scaling blends each frequency with itself divided by `factor`. They differ in the share."""
    radians_in_training = rope.original_max_position_embeddings / (2 * math.pi)
    match rope.rope_type:
        case "llama3":
            turns = frequencies * radians_in_training
            return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(
                0, 1
            )
        case "yarn":
            pairs = len(frequencies)
            fast, slow = (
                pairs * math.log(radians_in_training / turns, rope.rope_theta)
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
            return ((torch.arange(pairs) - fast) / (slow - fast or 0.001)).clamp(0, 1)
        case _:
            return float(rope.rope_type == "linear")


def _magnitude(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
