"""The two inner loops of a step. Each keeps the sums of a *tile*, up to TILE rows, in registers.

Every sum is taken in index order, so a row's result is the same, bit for bit, whatever its tile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import int64, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from streamsvc_kernels.cpu.numbers import Array, inlined, narrow, serial, widen
from streamsvc_kernels.cpu.simd import CHUNK, INDEX, LANES, Vectors, has_feature
from streamsvc_kernels.ops import PAGE_SIZE

TILE = 8
BAND = 3  # panels at once: with a whole tile, their sums fill 24 of AVX-512's 32 registers
_WIDTHS = (1, 2, 3, 4, TILE)
_NARROW_TILE = 4  # without AVX-512, a vector takes two registers or more


def staging_like(x: Array) -> Array:
    """Empty, in the type to stage `x` in: float32, unless the processor multiplies bfloat16 as it is."""
    return np.empty(0, np.uint16 if x.dtype == np.uint16 and has_feature("avx512bf16") else np.float32)


@inlined
def width_for(rows: int) -> int:
    return rows if rows <= 4 else TILE


@serial
def stage(rows: Array, area: Array) -> None:
    """Lay a tile out a pair of columns at a time, so that one pointer walks it. Its last row fills it up."""
    width = uint64(width_for(len(rows)))
    for t in range(width):
        row = rows[min(int64(t), len(rows) - 1)]
        for pair in range(uint64(len(row) // 2)):
            at, column = (pair * width + t) * uint64(2), pair * uint64(2)
            area[at] = narrow(widen(row[column]), area)
            area[at + uint64(1)] = narrow(widen(row[column + uint64(1)]), area)


def _for_the_width(builder: Any, width: Any, emit: Callable[[int], None]) -> None:
    for count in _WIDTHS:
        with builder.if_then(builder.icmp_signed("==", width, INDEX(count))):
            emit(count)


@intrinsic
def tile_times_panels(
    _: Any, area: Any, matrix: Any, sums: Any, _width: Any, starts: Any, later: Any, _pace: Any, _column: Any
) -> Any:
    """A staged tile times BAND panels, into `sums[:width, column : column + BAND * LANES]`.

    `starts` are the panels' offsets in `matrix`. Meanwhile, `pace` elements for each pair of columns
    are prefetched from each offset in `later`.
    """
    paired = area.dtype == types.uint16  # a lane then takes both columns of a pair at once

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(context, builder, matrix.dtype)
        staged, weights, out = v.arrays(signature.args[:3], args)
        width, pace, column = args[3], args[6], args[7]
        panels, upcoming = (cgutils.unpack_tuple(builder, offsets) for offsets in args[4:6])
        pairs = builder.lshr(builder.extract_value(weights.shape, matrix.ndim - 1), INDEX(1))

        def block(count: int, rows: range, band: range, fetches: bool) -> None:
            totals = {(t, n): v.zeros() for t in rows for n in band}
            with cgutils.for_range(builder, pairs) as (pair, _):
                for n in band if fetches and rows.start == 0 else ():
                    v.prefetch(v.at(weights.data, upcoming[n], (pair, pace)))
                chunks = [v.load(v.at(weights.data, panels[n], (pair, CHUNK))) for n in band]
                halves = [chunks] if paired else zip(*map(v.halves, chunks), strict=True)
                for half, parts in enumerate(halves):
                    for t in rows:
                        x = v.broadcast(v.at(staged.data, (pair, 2 * count), 2 * t + half))
                        for n, part in zip(band, parts, strict=True):
                            v.add_products(totals[t, n], part, x)
            for (t, n), total in totals.items():
                v.store(builder.load(total), v.at(v.row(out, t), column, n * LANES))

        def emit(count: int, fetches: bool = True) -> None:
            height, breadth = (TILE, BAND) if has_feature("avx512f") or count == 1 else (_NARROW_TILE, 1)
            for n in range(0, BAND, breadth):
                for t in range(0, count, height):
                    block(count, range(t, min(t + height, count)), range(n, n + breadth), fetches)

        whole = builder.icmp_signed("==", width, INDEX(TILE))
        with builder.if_else(builder.and_(whole, cgutils.is_null(builder, pace))) as (then, otherwise):
            with then:
                emit(TILE, fetches=False)
            with otherwise:
                _for_the_width(builder, width, emit)

    return types.void(area, matrix, sums, types.intp, starts, later, types.intp, types.intp), build


@intrinsic
def weigh_values(
    _: Any, weights: Any, values: Any, offsets: Any, sums: Any, _width: Any, _start: Any, _end: Any
) -> Any:
    """`sums[t] = Σ weights[t, i] * value i`, for `start <= i < end` and `t < width`.

    `offsets` says where each page starts in `values`, and has BAND more, which are only prefetched.
    The rows of `sums` are padded to whole chunks.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        v = Vectors(context, builder, values.dtype)
        factors, cache, pages, out = v.arrays(signature.args[:4], args)
        (width, start, end), size = args[4:], builder.extract_value(cache.shape, values.ndim - 1)
        aligned = builder.and_(start, INDEX(-PAGE_SIZE))

        def block(rows: range, column: Any, mask: Any) -> None:
            totals = {t: (v.zeros(), v.zeros()) for t in rows}
            with cgutils.for_range_slice(builder, aligned, end, INDEX(PAGE_SIZE)) as (first, _):
                page = builder.udiv(first, INDEX(PAGE_SIZE))
                now, later = (builder.load(v.at(pages.data, page, ahead)) for ahead in (0, BAND))
                low = v.call("llvm.smax.i64", INDEX, start, first)
                high = v.call("llvm.smin.i64", INDEX, end, builder.add(first, INDEX(PAGE_SIZE)))
                with cgutils.for_range_slice(builder, low, high, INDEX(1)) as (i, _):
                    place = v.at(cache.data, (builder.sub(i, first), size), column)
                    v.prefetch(v.at(place, later))
                    halves = v.halves(v.load(v.at(place, now), mask))
                    for t in rows:
                        factor = v.broadcast(v.at(v.row(factors, t), i))
                        for total, half in zip(totals[t], halves, strict=True):
                            v.add_products(total, half, factor)
            for t in rows:
                v.store(v.in_order(list(map(builder.load, totals[t]))), v.at(v.row(out, t), column))

        def emit(count: int) -> None:
            height = TILE if has_feature("avx512f") else _NARROW_TILE // 2
            for t in range(0, count, height):
                v.each_chunk(size, partial(block, range(t, min(t + height, count))))

        _for_the_width(builder, width, emit)

    return types.void(weights, values, offsets, sums, types.intp, types.intp, types.intp), build
