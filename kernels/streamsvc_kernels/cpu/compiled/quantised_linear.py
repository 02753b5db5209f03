"""Kernels over a quantised matrix, whose codes and headers they get as `[panels, bytes of a panel]`.

Each function takes an encoding, and returns the kernel for it.
"""

import os
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamsvc_kernels.constants import BAND_PANELS, PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import HeaderLayout
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.blocks import Block, Panel, Run
from streamsvc_kernels.cpu.compiled.linear import locate, write_band
from streamsvc_kernels.cpu.compiled.linking import call_linked
from streamsvc_kernels.cpu.compiled.quantised_tiles import BandProduct, band_product_function
from streamsvc_kernels.cpu.compiled.scalars import INT32, INT64, Array, jit
from streamsvc_kernels.cpu.compiled.simd import LANES, VectorBuilder
from streamsvc_kernels.encoding import RUN, Encoding

_PREFETCH_BYTES = int(os.environ.get("PF", 2048))  # of codes, ahead in each panel


def linear(encoding: Encoding) -> Any:
    multiply_band = _band_product(encoding)
    prefetch_blocks = -(-_PREFETCH_BYTES * 8 // (PANEL_ROWS * encoding.block * encoding.bits))

    @jit
    def kernel(
        task: Task,
        out: Array,
        x: Array,
        codes: Array,
        headers: Array,
        bias: Array,
        first: int,
        end: int,
        scratch: Array,
    ) -> None:
        """Like `linear.linear`. `x` comes from `int8_inputs`, or is float32 for e4m3."""
        band, tile, first_token, tokens = locate(task)
        bands = len(codes) // BAND_PANELS
        sums = scratch[task.thread]
        ahead = prefetch_blocks if tile == 0 else 0  # later tiles find the band in the cache
        multiply_band(sums, x[first_token:], tokens, codes[band], headers[band], bands, ahead)
        write_band(out[first_token:], tokens, sums, band, bands, bias, first, end)

    return kernel


def embed(encoding: Encoding) -> Any:
    unpack_row = _row_unpacker(encoding)

    @jit
    def kernel(task: Task, out: Array, tokens: Array, codes: Array, headers: Array) -> None:
        """A task writes one token's row of the matrix."""
        panel, row = divmod(tokens[task.number], PANEL_ROWS)
        unpack_row(out[task.number], codes[panel], headers[panel], row)

    return kernel


def _count_blocks(simd: VectorBuilder, encoding: Encoding, headers: Any) -> Any:
    return simd.builder.udiv(simd.last_dimension(headers), INT64(HeaderLayout.of(encoding).size))


def _band_product(encoding: Encoding) -> Any:
    @intrinsic
    def multiply_band(
        _: Any, sums: Any, x: Any, _tokens: Any, codes: Any, headers: Any, _stride: Any, _ahead: Any
    ) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            simd = VectorBuilder(context, builder)
            sums_value, x_value, tokens, codes_value, headers_value, panel_stride, ahead = args
            inputs = simd.array(x, x_value)
            first_headers = simd.array(headers, headers_value)
            product = BandProduct(
                sums=simd.array(sums, sums_value).data,
                inputs=builder.bitcast(inputs.data, INT32.as_pointer()),
                input_stride=simd.last_dimension(inputs),
                tokens=tokens,
                codes=simd.array(codes, codes_value).data,
                headers=first_headers.data,
                blocks=_count_blocks(simd, encoding, first_headers),
                panel_stride=panel_stride,
                prefetch_blocks=ahead,
            )
            call_linked(builder, band_product_function(encoding), list(product))

        return types.void(sums, x, types.int64, codes, headers, types.int64, types.int64), emit

    return multiply_band


def _row_unpacker(encoding: Encoding) -> Any:
    """It unpacks a whole vector of rows with the product's own code, and keeps one lane."""

    @intrinsic
    def unpack_row(_: Any, out: Any, codes: Any, headers: Any, _row: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            simd = VectorBuilder(context, builder)
            out_value, codes_value, headers_value, row = args
            floats = simd.array(out, out_value).data
            panel_headers = simd.array(headers, headers_value)
            lane = builder.urem(row, INT64(LANES))
            panel = Panel(simd.array(codes, codes_value).data, panel_headers.data, builder.sub(row, lane))
            with cgutils.for_range(builder, _count_blocks(simd, encoding, panel_headers)) as (
                block_number,
                _,
            ):
                block = Block(simd, encoding, panel, block_number)
                with cgutils.for_range(builder, INT64(encoding.block // RUN)) as (run_number, _):
                    run = Run(block, run_number)
                    place = simd.offset(floats, (block_number, encoding.block), (run_number, RUN))
                    for column in range(RUN):
                        weight = builder.extract_element(run.weights(column), lane)
                        builder.store(weight, simd.offset(place, column))

        return types.void(out, codes, headers, types.int64), emit

    return unpack_row
