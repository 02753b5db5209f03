"""The loop that prefill and decode share: an online softmax over a range of one KV head's paged tokens."""

import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels import constants

PAGE_SIZE = tl.constexpr(constants.PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
MIN_DOT = 16  # the shortest side that `tl.dot` takes
# The page lookup takes half of a pipeline's stages. With the usual three, keys and values get one buffer,
# and the next block is not fetched during the work on this one.
STAGES = 5


def padded(size: int) -> int:
    """The side of the smallest block that holds `size` and that `tl.dot` takes."""
    return int(max(triton.next_power_of_2(size), MIN_DOT))


def keys_per_block(q: Tensor) -> int:
    """Few for wide heads, to fit shared memory, and for float32, whose IEEE products run in registers."""
    return 64 if q.element_size() == 2 and q.shape[-1] <= 128 else MIN_DOT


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
    scale: tl.constexpr = LOG2_E / D**0.5
    dims = tl.arange(0, q.shape[1])[None, :]
    seen_by_all_from = tl.max(positions) - window + 1
    seen_by_all_to = tl.minimum(tl.min(positions) + 1, end)

    # The peak starts finite, or a row that sees nothing of its first block would compute inf - inf.
    peak = tl.full([q.shape[0]], -1e30, tl.float32)
    total = tl.zeros([q.shape[0]], tl.float32)
    output = tl.zeros(q.shape, tl.float32)
    for first in range(start, end, BLOCK_KEYS):
        tokens = first + tl.arange(0, BLOCK_KEYS)
        pages = tl.load(block_table + tokens // PAGE_SIZE, tokens < end, 0).to(tl.int64)
        cached = ((pages * G + kv_head) * PAGE_SIZE + tokens % PAGE_SIZE)[:, None] * D + dims
        inside = (tokens < end)[:, None] & (dims < D)
        k = tl.load(keys + cached, inside, 0.0).to(q.dtype)
        v = tl.load(values + cached, inside, 0.0).to(q.dtype)

        # Only blocks at an edge are masked. The mask is the product's starting value: a branch between
        # the two products would hide their chain from the compiler, which then passes the weights
        # through shared memory.
        mask = tl.zeros([q.shape[0], BLOCK_KEYS], tl.float32)
        if (first < seen_by_all_from) | (first + BLOCK_KEYS > seen_by_all_to):
            distance = positions[:, None] - tokens[None, :]
            visible = (distance >= 0) & (distance < window) & (tokens < end)[None, :]
            mask = tl.where(visible, 0.0, -float("inf"))
        scores = tl.dot(q, tl.trans(k), mask, input_precision="ieee")

        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype), v, output * decay[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a row that saw nothing yields zeros
    return output / total[:, None], peak + tl.log2(total)
