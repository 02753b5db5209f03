"""Emits LLVM vector code, for the loops in `tiles`.

Numba's own vectoriser neither keeps a tile of sums in registers nor uses the bfloat16 dot product.
LLVM lowers these 16-lane vectors to whatever the processor has: AVX-512, AVX2, SSE or NEON.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from streamsvc_kernels.cpu.numbers import FLOAT, INT16, INT32

LANES = 16
CHUNK = 2 * LANES  # elements read at a time: one 512-bit register of 16-bit values
FLOATS, INDEX = ir.VectorType(FLOAT, LANES), ir.IntType(64)


@cache
def has_feature(name: str) -> bool:
    """Of the processor that Numba compiles for."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class Vectors:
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
        return self.at(array.data, (index, self.builder.extract_value(array.shape, 1)))

    def at(self, pointer: Any, *offsets: Any) -> Any:
        """`pointer` plus each offset, which is a number or a pair of factors."""
        for offset in offsets:
            factors = offset if isinstance(offset, tuple) else (offset,)
            values = (INDEX(factor) if isinstance(factor, int) else factor for factor in factors)
            pointer = self.builder.gep(pointer, [reduce(self.builder.mul, values)])
        return pointer

    def arrays(self, kinds: Any, values: Any) -> list[Any]:
        views = map(self.context.make_array, kinds)
        return [view(self.context, self.builder, value) for view, value in zip(views, values, strict=False)]

    def zeros(self) -> Any:
        """A variable, which LLVM keeps in a register."""
        return cgutils.alloca_once_value(self.builder, FLOATS(None))

    def broadcast(self, pointer: Any) -> Any:
        """32 bits to every lane: a float, or a pair of 16-bit values."""
        if pointer.type.pointee == FLOAT:
            return self.splat(self.builder.load(pointer), LANES)
        pair = self.builder.load(self.builder.bitcast(pointer, INT32.as_pointer()))
        return self.builder.bitcast(self.splat(pair, LANES), ir.VectorType(INT16, CHUNK))

    def each_chunk(self, length: Any, body: Callable[[Any, Any], None]) -> None:
        """Emit `body(offset, mask)` over a row. Only a last, partial chunk has a mask."""
        builder, index = self.builder, length.type
        whole = builder.and_(length, index(-CHUNK))
        with cgutils.for_range_slice(builder, index(0), whole, index(CHUNK)) as (offset, _):
            body(offset, None)
        with builder.if_then(builder.icmp_signed("<", whole, length), likely=False):
            left = self.splat(builder.trunc(builder.sub(length, whole), INT32), CHUNK)
            body(whole, builder.icmp_signed("<", left.type(list(range(CHUNK))), left))

    def load(self, start: Any, mask: Any = None) -> Any:
        element, name = (FLOAT, "f32") if self.dtype == types.float32 else (INT16, "i16")
        chunk = ir.VectorType(element, CHUNK)
        pointer = self.builder.bitcast(start, chunk.as_pointer())
        if mask is None:
            return self.builder.load(pointer, align=2)
        return self.call(f"llvm.masked.load.v{CHUNK}{name}.p0", chunk, pointer, INT32(2), mask, chunk(None))

    def store(self, floats: Any, pointer: Any) -> None:
        self.builder.store(floats, self.builder.bitcast(pointer, floats.type.as_pointer()), align=4)

    def prefetch(self, pointer: Any) -> None:
        """Start loading a line into the second-level cache. It never faults."""
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))

    def halves(self, chunk: Any) -> list[Any]:
        """A chunk as two float vectors: for bfloat16 its even and odd elements, and otherwise in order."""
        builder = self.builder
        if self.dtype == types.uint16:
            pairs = builder.bitcast(chunk, ir.VectorType(INT32, LANES))
            even = builder.shl(pairs, pairs.type([16] * LANES))
            odd = builder.and_(pairs, pairs.type([-0x10000] * LANES))
            return [builder.bitcast(even, FLOATS), builder.bitcast(odd, FLOATS)]
        if self.dtype == types.int16:
            chunk = builder.fpext(
                builder.bitcast(chunk, ir.VectorType(ir.HalfType(), CHUNK)), ir.VectorType(FLOAT, CHUNK)
            )
        return [self.pick(chunk, chunk, range(start, start + LANES)) for start in (0, LANES)]

    def in_order(self, halves: list[Any]) -> Any:
        """The inverse of the split that `halves` makes."""
        evens_first = [i // 2 + i % 2 * LANES for i in range(CHUNK)]
        return self.pick(halves[0], halves[1], evens_first if self.dtype == types.uint16 else range(CHUNK))

    def add_products(self, total: Any, a: Any, b: Any) -> None:
        """Add to a variable: floats lane by lane, and chunks of bfloat16 a pair to a lane."""
        if a.type == FLOATS:
            name = f"llvm.fmuladd.v{LANES}f32"
            self.builder.store(self.call(name, FLOATS, a, b, self.builder.load(total)), total)
        elif has_feature("avx512bf16"):
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            a, b = (self.builder.bitcast(chunk, ir.VectorType(_BFloat(), CHUNK)) for chunk in (a, b))
            self.builder.store(self.call(name, FLOATS, self.builder.load(total), a, b), total)
        else:
            for a_half, b_half in zip(self.halves(a), self.halves(b), strict=True):
                self.add_products(total, a_half, b_half)
