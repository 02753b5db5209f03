"""Applies grammars' bit masks to logits, in place.

The logits are `[B, V]`, and the masks `[B, ceil(V / 32)]` int32. Token `t` is allowed if bit `t % 32` of word
`t // 32` is set. The grid is (row, block of BLOCK tokens).
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def mask_kernel(logits: tl.tensor, masks: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # Positions past V get a word of all ones, so nothing is stored there.
    words = tl.load(masks + row * ((V + 31) // 32) + tokens // 32, tokens < V, -1)
    is_forbidden = (words >> tokens % 32) & 1 == 0
    tl.store(logits + row * V + tokens, float("-inf"), is_forbidden)


def mask_logits(logits: Tensor, masks: Tensor) -> None:
    batch, vocab_size = logits.shape
    mask_kernel[batch, triton.cdiv(vocab_size, BLOCK)](logits, masks, V=vocab_size, BLOCK=BLOCK)
