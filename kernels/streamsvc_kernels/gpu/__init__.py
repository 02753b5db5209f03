"""`ops.Ops` in Triton.

Every function here can be captured in a CUDA graph: grids and scratch depend on shapes alone, and
nothing is read back. Kernels are compiled for a model's sizes, never for a batch's, so a warm-up on a small
batch compiles all that later calls use. They run on the current CUDA device. Tensors must be contiguous,
except for activations that are only read. A block table may be a slice of a wider one.
"""

from streamsvc_kernels.gpu.activation import silu_mul
from streamsvc_kernels.gpu.decode import decode_attention
from streamsvc_kernels.gpu.mask import mask_logits
from streamsvc_kernels.gpu.norm import add_rms_norm
from streamsvc_kernels.gpu.prefill import prefill_attention
from streamsvc_kernels.gpu.rope import rope_and_store
from streamsvc_kernels.gpu.sampling import sample
from streamsvc_kernels.reference import PACKED, linear

__all__ = [
    "PACKED",
    "add_rms_norm",
    "decode_attention",
    "linear",
    "mask_logits",
    "prefill_attention",
    "rope_and_store",
    "sample",
    "silu_mul",
]
