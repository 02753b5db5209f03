"""Kernels over a quantised matrix, which they get as `[panels, bytes of a panel]`.

Each function takes an encoding, and returns the kernel for it.
"""

import os
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamsvc_kernels.constants import BAND_PANELS, PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import LANE_BYTES, BlockLayout
from streamsvc_kernels.cpu.calling import Task
from streamsvc_kernels.cpu.compiled.blocks import Block, Run
from streamsvc_kernels.cpu.compiled.linear import locate, write_band
from streamsvc_kernels.cpu.compiled.linking import call_linked
from streamsvc_kernels.cpu.compiled.quantised_tiles import BandProduct, band_product_function
from streamsvc_kernels.cpu.compiled.scalars import INT32, INT64, Array, jit
from streamsvc_kernels.cpu.compiled.simd import LANES, VectorBuilder
from streamsvc_kernels.encoding import RUN, Encoding

_PREFETCH_BYTES = int(os.environ.get("PF", 2048))


def linear(encoding: Encoding) -> Any:
    multiply_band = _band_product(encoding)

    @jit
    def kernel(
        task: Task, out: Array, x: Array, panels: Array, bias: Array, first: int, end: int, scratch: Array
    ) -> None:
        """Like `linear.linear`. `x` comes from `int8_inputs`, or is float32 for e4m3."""
        band, tile, first_token, tokens = locate(task)
        bands = len(panels) // BAND_PANELS
        sums = scratch[task.thread]
        distance = _PREFETCH_BYTES if tile == 0 else 0
        multiply_band(sums, x[first_token:], tokens, panels, band, distance)
        write_band(out[first_token:], tokens, sums, band, bands, bias, first, end)

    return kernel


def embed(encoding: Encoding) -> Any:
    unpack_row = _row_unpacker(encoding)

    @jit
    def kernel(task: Task, out: Array, tokens: Array, panels: Array) -> None:
        """A task writes one token's row of the matrix."""
        panel, row = divmod(tokens[task.number], PANEL_ROWS)
        unpack_row(out[task.number], panels[panel], row)

    return kernel


def _count_blocks(simd: VectorBuilder, encoding: Encoding, panels: Any) -> Any:
    return simd.builder.udiv(simd.last_dimension(panels), INT64(BlockLayout.of(encoding).block_bytes))


def _band_product(encoding: Encoding) -> Any:
    @intrinsic
    def multiply_band(
        _: Any, sums: Any, x: Any, _tokens: Any, panels: Any, _band: Any, _distance: Any
    ) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            simd = VectorBuilder(context, builder)
            sums_value, x_value, tokens, panels_value, band, distance = args
            inputs = simd.array(x, x_value)
            weights = simd.array(panels, panels_value)
            product = BandProduct(
                sums=simd.array(sums, sums_value).data,
                inputs=builder.bitcast(inputs.data, INT32.as_pointer()),
                input_stride=simd.last_dimension(inputs),
                tokens=tokens,
                weights=simd.row(weights, band),
                panel_stride=builder.udiv(
                    builder.mul(*cgutils.unpack_tuple(builder, weights.shape)), INT64(BAND_PANELS)
                ),
                blocks=_count_blocks(simd, encoding, weights),
                prefetch_distance=distance,
            )
            call_linked(builder, band_product_function(encoding), list(product))

        return types.void(sums, x, types.int64, panels, types.int64, types.int64), emit

    return multiply_band


def _row_unpacker(encoding: Encoding) -> Any:
    """It unpacks a whole vector of rows with the product's own code, and keeps one lane."""
    block_bytes = BlockLayout.of(encoding).block_bytes

    @intrinsic
    def unpack_row(_: Any, out: Any, panel: Any, _row: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            simd = VectorBuilder(context, builder)
            floats = simd.array(out, args[0]).data
            weights = simd.array(panel, args[1])
            lane = builder.urem(args[2], INT64(LANES))
            first_row = builder.sub(args[2], lane)
            with cgutils.for_range(builder, _count_blocks(simd, encoding, weights)) as (block_number, _):
                block = Block(
                    simd, encoding, simd.offset(weights.data, (block_number, block_bytes)), first_row
                )
                with cgutils.for_range(builder, INT64(encoding.block // RUN)) as (run_number, _):
                    run = Run(block, run_number)
                    place = simd.offset(floats, (block_number, encoding.block), (run_number, RUN))
                    for column in range(RUN):
                        quad, within_quad = divmod(column, LANE_BYTES)
                        group = column // (encoding.group or RUN)
                        values = builder.fmul(run.scales(group), run.levels(run.codes(quad), within_quad))
                        if encoding.offset_type:
                            values = builder.fadd(values, run.offsets(group))
                        builder.store(builder.extract_element(values, lane), simd.offset(place, column))

        return types.void(out, panel, types.int64), emit

    return unpack_row
