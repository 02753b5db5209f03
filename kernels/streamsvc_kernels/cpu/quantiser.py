"""Quantises a matrix of floats on the CPU's threads, whichever device will run it."""

from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from streamsvc_kernels.cpu.graph import Graph, RowCount, Stage
from streamsvc_kernels.cpu.kernel_cache import CompileListener
from streamsvc_kernels.cpu.target import host_target
from streamsvc_kernels.encoding import MAX_BLOCK, RUN, Encoding, largest_block
from streamsvc_kernels.quantised import QuantisedRows

_SOURCES = ("encoding.py", "quantised.py", "cpu/quantiser.py", "cpu/compiled/scale_search.py")


def quantiser_digest() -> str:
    """It changes with any edit to the search, or to the layout of its results."""
    package = Path(__file__).parents[1]
    return sha256(b"".join((package / name).read_bytes() for name in _SOURCES)).hexdigest()


def encoding_for(bits: int, columns: int) -> Encoding:
    """Offsets are worth their bytes only below 6 bits, and a second level of scales only below 8."""
    if bits == 8:
        return Encoding(bits, RUN, zero=128)
    if bits == 6:
        return Encoding(bits, largest_block(columns), zero=32, group=RUN)
    return Encoding(bits, largest_block(columns), offset_type="float16", group=RUN)


def quantise(weights: Tensor, encoding: Encoding, listener: CompileListener) -> QuantisedRows:
    """`encoding` comes from `encoding_for`."""
    rows, columns = weights.shape
    threads = torch.get_num_threads()
    codes = torch.empty(rows, columns, dtype=torch.uint8)
    scales, offsets = torch.empty(2, rows, columns // encoding.block, dtype=torch.float16)
    group_scales, group_offsets = torch.empty(2, rows, columns // RUN, dtype=torch.int8)
    scratch = torch.empty(threads, 4, MAX_BLOCK)
    count = RowCount(rows)
    count.set(rows)
    arguments = codes, scales, offsets, group_scales, group_offsets, weights.contiguous(), scratch
    stage = Stage("scale_search.quantise", arguments, count, encoding=encoding)
    Graph([stage], host_target(), threads, listener).run()
    return QuantisedRows.from_codes(
        encoding,
        codes,
        scales=scales,
        offsets=offsets if encoding.offset_type else None,
        group_scales=group_scales if encoding.group else None,
        group_offsets=group_offsets if encoding.group and encoding.offset_type else None,
    )
