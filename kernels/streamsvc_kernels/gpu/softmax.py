"""The loop that `prefill.py` and `decode.py` share: attention over a range of one KV head's tokens.

Keys and values are `[pages, G, PAGE_SIZE, D]`. A sequence's token `t` is at offset `t % PAGE_SIZE` of the
page `block_table[t // PAGE_SIZE]`. The loop takes BLOCK_KEYS tokens at a time, with an online softmax: it
keeps each row's running maximum and denominator, and rescales the output when the maximum rises.
"""

import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels import constants

PAGE_SIZE = tl.constexpr(constants.PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
MIN_DOT_SIZE = 16  # the shortest side that `tl.dot` takes

# Looking up the pages takes half of the software pipeline's stages. With the usual three stages, keys and
# values would get only one buffer, and the next block could not be fetched during the work on this one.
PIPELINE_STAGES = 5


def dot_block_size(size: int) -> int:
    """The side of the smallest block that holds `size` and that `tl.dot` takes."""
    return int(max(triton.next_power_of_2(size), MIN_DOT_SIZE))


def keys_per_block(q: Tensor) -> int:
    """Wide heads get few, to fit shared memory. So does float32, whose IEEE products run in registers."""
    return 64 if q.element_size() == 2 and q.shape[-1] <= 128 else MIN_DOT_SIZE


@triton.jit
def attend(
    q: tl.tensor,  # [rows, BLOCK_D]
    positions: tl.tensor,  # [rows]: a row sees the `window` tokens that end at its position
    window: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Attend to tokens `start:end`. Return the output, and log2 of each row's softmax denominator.

    No slot outside the range is read: it may hold NaN, which a weight of zero would not cancel.
    """
    scale: tl.constexpr = LOG2_E / D**0.5  # the softmax is in base 2
    dims = tl.arange(0, q.shape[1])[None, :]
    # Every row sees all of the tokens between these two.
    unmasked_start = tl.max(positions) - window + 1
    unmasked_end = tl.minimum(tl.min(positions) + 1, end)

    # The maximum starts finite, or a row that sees nothing of its first block would compute inf - inf.
    running_max = tl.full([q.shape[0]], -1e30, tl.float32)
    denominator = tl.zeros([q.shape[0]], tl.float32)
    output = tl.zeros(q.shape, tl.float32)
    for block_start in range(start, end, BLOCK_KEYS):
        tokens = block_start + tl.arange(0, BLOCK_KEYS)
        pages = tl.load(block_table + tokens // PAGE_SIZE, tokens < end, 0).to(tl.int64)
        cache_offsets = ((pages * G + kv_head) * PAGE_SIZE + tokens % PAGE_SIZE)[:, None] * D + dims
        in_bounds = (tokens < end)[:, None] & (dims < D)
        k = tl.load(keys + cache_offsets, in_bounds, 0.0).to(q.dtype)
        v = tl.load(values + cache_offsets, in_bounds, 0.0).to(q.dtype)

        # Only blocks at an edge are masked. The mask is the product's starting value: a branch between
        # the two products would hide their chain from the compiler, which then passes the weights
        # through shared memory.
        mask = tl.zeros([q.shape[0], BLOCK_KEYS], tl.float32)
        if (block_start < unmasked_start) | (block_start + BLOCK_KEYS > unmasked_end):
            distance = positions[:, None] - tokens[None, :]
            visible = (distance >= 0) & (distance < window) & (tokens < end)[None, :]
            mask = tl.where(visible, 0.0, -float("inf"))
        scores = tl.dot(q, tl.trans(k), mask, input_precision="ieee")

        new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        denominator = denominator * rescale + tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype), v, output * rescale[:, None], input_precision="ieee")
        running_max = new_max

    denominator = tl.where(denominator == 0, 1.0, denominator)  # a row that saw nothing yields zeros
    return output / denominator[:, None], running_max + tl.log2(denominator)
