"""The inner loops of decoding, written as LLVM vectors.

Numba's own vectoriser neither keeps a tile of sums in registers nor uses the bfloat16 dot product.
LLVM lowers these 16-lane vectors to whatever the processor has: AVX-512, AVX2, SSE or NEON.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from streamsvc_kernels.cpu.numbers import FLOAT, INT16, INT32

LANES = 16
CHUNK = 2 * LANES  # elements read at a time: one 512-bit register of 16-bit values
_READ_AHEAD = 2048  # bytes
_FLOATS = ir.VectorType(FLOAT, LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class _Vectors:
    """Emits vector code for arrays of one element type."""

    def __init__(self, context: Any, builder: Any, dtype: Any) -> None:
        self.context, self.builder, self.dtype = context, builder, dtype

    def call(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def pick(self, a: Any, b: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def splat(self, value: Any, count: int) -> Any:
        first = self.builder.insert_element(ir.VectorType(value.type, count)(None), value, INT32(0))
        return self.pick(first, first, [0] * count)

    def row(self, array: Any, index: Any) -> Any:
        """A pointer to a row of a contiguous matrix."""
        width = self.builder.extract_value(array.shape, 1)
        return self.builder.gep(array.data, [self.builder.mul(index, width)])

    def each_chunk(self, length: Any, body: Callable[[Any, Any], None]) -> None:
        """Emit `body(offset, mask)` over a row. Only a last, partial chunk has a mask."""
        builder, index = self.builder, length.type
        whole = builder.and_(length, index(-CHUNK))
        with cgutils.for_range_slice(builder, index(0), whole, index(CHUNK)) as (offset, _):
            body(offset, None)
        with builder.if_then(builder.icmp_signed("<", whole, length), likely=False):
            left = self.splat(builder.trunc(builder.sub(length, whole), INT32), CHUNK)
            body(whole, builder.icmp_signed("<", left.type(list(range(CHUNK))), left))

    def load(self, row: Any, offset: Any, mask: Any) -> Any:
        element, name = (FLOAT, "f32") if self.dtype == types.float32 else (INT16, "i16")
        chunk = ir.VectorType(element, CHUNK)
        pointer = self.builder.bitcast(self.builder.gep(row, [offset]), chunk.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=2)
        return self.call(f"llvm.masked.load.v{CHUNK}{name}.p0", chunk, pointer, INT32(2), mask, chunk(None))

    def prefetch(self, pointer: Any, ahead: Any) -> None:
        """Start loading the line that is `ahead` bytes on into the second-level cache. It never faults."""
        address = self.builder.gep(self.builder.bitcast(pointer, cgutils.voidptr_t), [ahead])
        self.call("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))

    def widen(self, chunk: Any) -> Any:
        builder, floats = self.builder, ir.VectorType(FLOAT, CHUNK)
        if self.dtype == types.uint16:
            bits = builder.zext(chunk, ir.VectorType(INT32, CHUNK))
            return builder.bitcast(builder.shl(bits, bits.type([16] * CHUNK)), floats)
        if self.dtype == types.int16:
            return builder.fpext(builder.bitcast(chunk, ir.VectorType(ir.HalfType(), CHUNK)), floats)
        return chunk

    def halves(self, chunk: Any) -> list[Any]:
        """A chunk as two float vectors, in whichever order is cheapest: a dot product doesn't care."""
        builder = self.builder
        if self.dtype == types.uint16:
            pairs = builder.bitcast(chunk, ir.VectorType(INT32, LANES))
            even = builder.shl(pairs, pairs.type([16] * LANES))
            odd = builder.and_(pairs, pairs.type([-0x10000] * LANES))
            return [builder.bitcast(even, _FLOATS), builder.bitcast(odd, _FLOATS)]
        wide = self.widen(chunk)
        return [self.pick(wide, wide, range(start, start + LANES)) for start in (0, LANES)]

    def add_products(self, sums: Any, a: Any, b: Any) -> Any:
        if self.dtype == types.uint16 and "+avx512bf16" in self.context.codegen().magic_tuple()[2]:
            a, b = (self.builder.bitcast(chunk, ir.VectorType(_BFloat(), CHUNK)) for chunk in (a, b))
            return self.call("llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, a, b)
        for a_half, b_half in zip(self.halves(a), self.halves(b), strict=True):
            sums = self.call(f"llvm.fmuladd.v{LANES}f32", _FLOATS, a_half, b_half, sums)
        return sums

    def totals(self, vectors: list[Any]) -> list[Any]:
        """The sum of each vector's lanes. The order of additions is the same however many there are."""
        folded = vectors
        for _ in range(LANES.bit_length() - 1):
            folded = [
                self.builder.fadd(self.pick(a, b, range(0, CHUNK, 2)), self.pick(a, b, range(1, CHUNK, 2)))
                for a, b in zip(folded[::2], folded[1::2] or folded, strict=True)
            ]
        return [self.builder.extract_element(folded[0], INT32(lane)) for lane in range(len(vectors))]


@intrinsic
def dots(_: Any, a: Any, a_rows: Any, b: Any, b_rows: Any) -> Any:
    """The float32 dot products of some rows of `a` with some rows of `b`, as a flat tuple, `a` major.

    The rows are tuples of indexes whose lengths multiply to 1, 2, 4, 8 or 16. `b` is read ahead.
    """
    result = types.UniTuple(types.float32, len(a_rows) * len(b_rows))

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        vectors = _Vectors(context, builder, a.dtype)
        left, right = (context.make_array(kind)(context, builder, args[at]) for kind, at in ((a, 0), (b, 2)))
        pairs = [
            (vectors.row(left, i), vectors.row(right, j), cgutils.alloca_once_value(builder, _FLOATS(None)))
            for i in cgutils.unpack_tuple(builder, args[1])
            for j in cgutils.unpack_tuple(builder, args[3])
        ]

        def accumulate(offset: Any, mask: Any) -> None:
            for _, y, _ in pairs[: len(b_rows)]:
                vectors.prefetch(builder.gep(y, [offset]), offset.type(_READ_AHEAD))
            for x, y, sums in pairs:  # LLVM merges the repeated loads
                chunks = vectors.load(x, offset, mask), vectors.load(y, offset, mask)
                builder.store(vectors.add_products(builder.load(sums), *chunks), sums)

        vectors.each_chunk(builder.extract_value(left.shape, 1), accumulate)
        return context.make_tuple(builder, result, vectors.totals([builder.load(s) for *_, s in pairs]))

    return result(a, a_rows, b, b_rows), build


@intrinsic
def add_weighted_rows(_: Any, total: Any, weights: Any, matrix: Any, _first: Any) -> Any:
    """`total += weights @ matrix[first : first + len(weights)]`. `total` is padded to whole chunks."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors, floats = _Vectors(context, builder, matrix.dtype), ir.VectorType(FLOAT, CHUNK)
        out, factors, rows = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], args, strict=False)
        )

        def accumulate(offset: Any, mask: Any) -> None:
            target = builder.bitcast(builder.gep(out.data, [offset]), floats.as_pointer())
            sums = cgutils.alloca_once_value(builder, builder.load(target, align=4))
            with cgutils.for_range(builder, factors.nitems) as loop:
                factor = vectors.splat(builder.load(builder.gep(factors.data, [loop.index])), CHUNK)
                row = vectors.widen(
                    vectors.load(vectors.row(rows, builder.add(args[3], loop.index)), offset, mask)
                )
                builder.store(
                    vectors.call(f"llvm.fmuladd.v{CHUNK}f32", floats, factor, row, builder.load(sums)), sums
                )
            builder.store(builder.load(sums), target, align=4)

        vectors.each_chunk(builder.extract_value(rows.shape, 1), accumulate)

    return types.void(total, weights, matrix, types.intp), build


@intrinsic
def prefetch(_: Any, array: Any) -> Any:
    """Start loading a contiguous array into the second-level cache."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        view, vectors = context.make_array(array)(context, builder, args[0]), _Vectors(context, builder, None)
        size = builder.mul(view.nitems, view.itemsize)
        with cgutils.for_range_slice(builder, size.type(0), size, size.type(64)) as (offset, _):
            vectors.prefetch(view.data, offset)

    return types.void(array), build
