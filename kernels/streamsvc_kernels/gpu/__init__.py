"""`ops.Ops` in Triton, for CUDA. Start with `ops.py`, which defines each operation and the letters in shapes.

Each module has a kernel and the function that launches it. Attention starts in `paged_attention.py`, and
quantised weights in `matrices.py`.

Every function here can be captured in a CUDA graph: grids and scratch depend on shapes alone, and
nothing is read back. Kernels are compiled for a model's sizes, never for a batch's, so a warm-up on a small
batch compiles all that later calls use. The exception is `linear` over quantised weights, which has a kernel
for up to 16 tokens, one for up to 192, and one for more.

Kernels run on the current CUDA device. Tensors must be contiguous, except for activations that are only
read. A block table may be a slice of a wider one.
"""

from streamsvc_kernels.gpu.activation import silu_mul
from streamsvc_kernels.gpu.mask import mask_logits
from streamsvc_kernels.gpu.matrices import embed, linear
from streamsvc_kernels.gpu.norm import add_rms_norm
from streamsvc_kernels.gpu.paged_attention import attention
from streamsvc_kernels.gpu.rope import rope_and_store
from streamsvc_kernels.gpu.sampling import sample
from streamsvc_kernels.reference import select_rows  # torch's own kernel suits this

__all__ = [
    "add_rms_norm",
    "attention",
    "embed",
    "linear",
    "mask_logits",
    "rope_and_store",
    "sample",
    "select_rows",
    "silu_mul",
]
