"""The MLP's gated activation, `silu(gate) * up`.

The input is `[T, 2 * INNER]`: each row has a token's gate values, and then its up values. The output is
`[T, INNER]`. The grid is (token, block of BLOCK columns).
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def silu_mul_kernel(gate_up: tl.tensor, out: tl.tensor, INNER: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = columns < INNER
    gate_pointers = gate_up + token * 2 * INNER + columns
    gate = tl.load(gate_pointers, in_bounds, 0.0).to(tl.float32)
    up = tl.load(gate_pointers + INNER, in_bounds, 0.0).to(tl.float32)
    tl.store(out + token * INNER + columns, gate * tl.sigmoid(gate) * up, in_bounds)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens = gate_up.shape[0]
    inner = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, inner)
    silu_mul_kernel[tokens, triton.cdiv(inner, BLOCK)](gate_up.contiguous(), out, INNER=inner, BLOCK=BLOCK)
    return out
