"""Rounds the inputs of a product with a quantised matrix to int8, with one scale for each run of 32.

Each run also gets the words of `block_layout.InputLayout`, which spare the product's inner loop some work.

- A group's integer sum begins at its *start*. That cancels the zero of the weights' codes. It also holds the
  bits of the float `PEDESTAL`, so the finished sum, read as a float, is `PEDESTAL` plus the dot product.
- The *correction* is `-PEDESTAL * scale`. One fused multiply-add then converts a sum and scales it.
- The *sum* of a group's inputs is what the weights' offset multiplies.
"""

from typing import Any

import numpy as np

from streamsvc_kernels.cpu.block_layout import InputLayout
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.blocks import unpacked_range
from streamsvc_kernels.cpu.compiled.byte_vectors import dot_product_for
from streamsvc_kernels.cpu.compiled.scalars import (
    Array,
    as_bytes,
    bits_of,
    float_from_bits,
    jit,
    maximum,
    widen,
)
from streamsvc_kernels.encoding import RUN, Encoding

# Floats within 2**22 of this are the whole numbers, in the order of their bits. No dot product is that large.
PEDESTAL = 1.5 * 2**23
_PEDESTAL_BITS = int(np.float32(PEDESTAL).view(np.int32))


def round_inputs(encoding: Encoding) -> Any:
    layout = InputLayout.of(encoding)
    group_size = RUN // layout.groups
    has_offsets = encoding.offset_type is not None
    zero, largest_code = unpacked_range(encoding)
    zero -= dot_product_for(largest_code).code_shift

    @jit
    def kernel(task: Task, out: Array, x: Array, width: int) -> None:
        """A task is one row."""
        for run in range(width // RUN):
            inputs = x[task.number, run * RUN :]
            words = out[task.number, run * layout.words :]
            largest = np.float32(0)
            for i in range(RUN):
                largest = maximum(largest, abs(widen(inputs[i])))
            # With its two lowest bits clear, the scale times the pedestal is exact.
            scale = float_from_bits(bits_of(largest / np.float32(127)) & ~3)
            inverse = np.float32(1) / scale if scale > np.float32(1e-30) else np.float32(0)
            values = as_bytes(words)
            for group in range(layout.groups):
                total = np.int32(0)
                for i in range(group * group_size, (group + 1) * group_size):
                    value = np.int32(np.rint(widen(inputs[i]) * inverse))
                    values[i] = value
                    total = np.int32(total + value)
                words[layout.starts + group] = _PEDESTAL_BITS - zero * total
                if has_offsets:
                    words[layout.sums + group] = bits_of(scale * np.float32(total))
            words[layout.scale] = bits_of(scale)
            words[layout.correction] = bits_of(np.float32(-PEDESTAL) * scale)

    return kernel
