"""The residual connection and the RMS norm after it, in one pass over a token's row."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_rms_norm_kernel(
    update: tl.tensor | None,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    row = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    total = tl.load(residual + row, inside, 0.0).to(tl.float32)
    if update is not None:
        total += tl.load(update + row, inside, 0.0).to(tl.float32)
        # The norm is that of the sum as stored, so round first.
        stored = total.to(residual.dtype.element_ty)
        tl.store(residual + row, stored, inside)
        total = stored.to(tl.float32)
    tl.store(out + row, total * tl.rsqrt(tl.sum(total * total) / HIDDEN + eps) * gain, inside)


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    hidden = residual.shape[-1]
    block = triton.next_power_of_2(hidden)
    # Eight columns a thread make one 16-byte load. With more warps than the row fills, two would hold
    # the same column, and one could read it after the other had updated it.
    warps = min(max(block // (8 * 32), 1), 16)
    out = residual.new_empty(residual.shape)
    if update is not None:
        update = update.contiguous()
    add_rms_norm_kernel[(residual.numel() // hidden,)](
        update, residual, weight, out, eps, HIDDEN=hidden, BLOCK=block, num_warps=warps
    )
    return out
