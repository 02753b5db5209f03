"""Applies a grammar's bit masks to logits."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def mask_kernel(logits: tl.tensor, masks: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + row * ((V + 31) // 32) + tokens // 32, tokens < V, -1)
    tl.store(logits + row * V + tokens, float("-inf"), (words >> tokens % 32) & 1 == 0)


def mask_logits(logits: Tensor, masks: Tensor) -> None:
    batch, vocab_size = logits.shape
    mask_kernel[batch, triton.cdiv(vocab_size, BLOCK)](logits, masks, V=vocab_size, BLOCK=BLOCK)
