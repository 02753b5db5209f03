"""Takes apart the integers into which formats pack several codes. The first code is in the lowest bits."""

import torch
from torch import Tensor

WORD_BITS = 32


def word_count(codes: int, bits: int) -> int:
    """The int32 words that hold this many codes."""
    return -(-codes * bits // WORD_BITS)


def unpack_columns(packed: Tensor, bits: int) -> Tensor:
    """From `[rows, n]` integers that each hold neighbouring columns, to `[rows, columns]` uint8."""
    in_bytes = packed.flatten().view(torch.uint8)
    codes = in_bytes if bits == 8 else torch.stack([in_bytes & 15, in_bytes >> 4], dim=1)
    return codes.view(len(packed), -1)


def unpack_rows(words: Tensor, bits: int, fields: tuple[int, ...] | None = None) -> Tensor:
    """From `[n, columns]` int32 that each hold neighbouring rows, to `[rows, columns]` uint8.

    `fields` has the place within a word of each of its rows, if they aren't in order.
    """
    words = words.contiguous()
    places = fields or range(WORD_BITS // bits)
    rows = [(words >> place * bits).to(torch.uint8) & 2**bits - 1 for place in places]
    return torch.stack(rows, dim=1).flatten(0, 1)
