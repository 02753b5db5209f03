"""Emits the code that unpacks a quantised panel, whose layout is in `block_layout.py`.

A *vector* of rows is a panel's 16 on a processor with 512-bit registers, and half of them on others.
A *quad* is four consecutive columns, which share a lane.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from streamsvc_kernels.constants import PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import LANE_BYTES, LINE_BYTES, HeaderLayout
from streamsvc_kernels.cpu.compiled.byte_vectors import (
    BYTES,
    INT8,
    INTS,
    SHORTS,
    DotProduct,
    dot_product_for,
    look_up,
    splat,
)
from streamsvc_kernels.cpu.compiled.scalars import INT16
from streamsvc_kernels.cpu.compiled.simd import FLOATS, LANES, VectorBuilder
from streamsvc_kernels.encoding import LEVEL_TABLES, RUN, Encoding, FloatType

QUADS = RUN // LANE_BYTES  # in a run

_HALVES = ir.VectorType(ir.HalfType(), LANES)
_LANE_SHORTS = ir.VectorType(INT16, LANES)
_E4M3_TO_HALF_BIAS = 2.0**8  # the two types' exponents have biases of 7 and 15


def _unpacked_range(encoding: Encoding) -> tuple[int, int]:
    """The zero of the bytes that `PackedRun.codes` gives, and the largest of them."""
    if table := LEVEL_TABLES.get(encoding.levels):
        return -min(table), max(table) - min(table)
    return encoding.zero, 2**encoding.bits - 1


def dot_product_of(encoding: Encoding) -> DotProduct:
    _, largest_code = _unpacked_range(encoding)
    return dot_product_for(largest_code)


def product_zero(encoding: Encoding) -> int:
    """The zero of the bytes that the dot product multiplies."""
    zero, _ = _unpacked_range(encoding)
    return zero - dot_product_of(encoding).code_shift


class Panel(NamedTuple):
    """One vector of a panel's rows, as LLVM values."""

    codes: Any  # a pointer to the first byte
    headers: Any  # the same
    first_row: Any  # within the panel


class Block:
    """One block of a vector of rows. Its floats are loaded at once."""

    def __init__(self, simd: VectorBuilder, encoding: Encoding, panel: Panel, number: Any) -> None:
        self.simd = simd
        self.encoding = encoding
        self.layout = HeaderLayout.of(encoding)
        self.first_row = panel.first_row
        self.header = simd.offset(panel.headers, (number, self.layout.size))
        self.codes = simd.offset(panel.codes, (number, encoding.block // RUN * encoding.bits * LINE_BYTES))
        self.scales = self._load_floats(0, encoding.scale_type)
        self.offsets = encoding.offset_type and self._load_floats(self.layout.offsets, encoding.offset_type)
        if encoding.levels == "e4m3":
            self.scales = simd.builder.fmul(self.scales, splat(FLOATS, _E4M3_TO_HALF_BIAS))

    def _load_floats(self, field: int, float_type: FloatType) -> Any:
        builder = self.simd.builder
        element_bytes = 4 if float_type == "float32" else 2
        pointer = self.simd.offset(self.header, field, (self.first_row, element_bytes))
        if float_type == "float32":
            return self.simd.load(pointer, FLOATS)
        if float_type == "float16":
            return builder.fpext(self.simd.load(pointer, _HALVES), FLOATS)
        bits = builder.zext(self.simd.load(pointer, _LANE_SHORTS), INTS)
        return builder.bitcast(builder.shl(bits, splat(INTS, 16)), FLOATS)


class PackedRun:
    """One run of a block."""

    def __init__(self, block: Block, number: Any) -> None:
        self._block = block
        self._simd = block.simd
        self._encoding = block.encoding
        self._layout = block.layout
        self._number = number
        self._start = self._simd.offset(block.codes, (number, block.encoding.bits * LINE_BYTES))

    def scales(self, group: int) -> Any:
        return self._times_multipliers(self._block.scales, self._layout.group_scales, group)

    def offsets(self, group: int) -> Any:
        return self._times_multipliers(self._block.offsets, self._layout.group_offsets, group)

    def weights(self, column: int) -> Any:
        builder = self._simd.builder
        quad, within_quad = divmod(column, LANE_BYTES)
        group = column // (self._encoding.group or RUN)
        scaled = builder.fmul(self.scales(group), self.levels(self.codes(quad), within_quad))
        return builder.fadd(scaled, self.offsets(group)) if self._encoding.offset_type else scaled

    def codes(self, quad: int) -> Any:
        """Unsigned bytes. A level from a table is raised by the zero of `_unpacked_range`."""
        encoding = self._encoding
        if encoding.bits == 8:
            return self.whole_bytes(quad)
        codes = self._field(0, encoding.low_bits, quad, to_bit=0)
        if encoding.high_bits:
            high = self._field(encoding.low_bits, encoding.high_bits, quad, to_bit=encoding.low_bits)
            codes = self._simd.builder.or_(codes, high)
        if table := LEVEL_TABLES.get(encoding.levels):
            codes = look_up(self._simd, [level - min(table) for level in table], codes)
        return codes

    def whole_bytes(self, quad: Any) -> Any:
        """`codes` for an encoding of 8 bits, where the quad may be a loop's variable."""
        return self._simd.load(self._line(quad), BYTES)

    def levels(self, quad_codes: Any, column: int) -> Any:
        """One column of a quad, as floats. For e4m3, `Block` makes up a missing factor in its scales."""
        builder = self._simd.builder
        codes = self._simd.pick(quad_codes, range(column, BYTES.count, LANE_BYTES))
        if self._encoding.levels != "e4m3":
            zero, _ = _unpacked_range(self._encoding)
            return builder.fsub(builder.uitofp(codes, FLOATS), splat(FLOATS, zero))
        # The sign goes to bit 15 and the rest to bits 13 to 7. As a float16, even a subnormal is then right.
        shifted = builder.shl(builder.sext(codes, _LANE_SHORTS), splat(_LANE_SHORTS, 7))
        halves = builder.and_(shifted, splat(_LANE_SHORTS, 0xBF80))
        return builder.fpext(builder.bitcast(halves, _HALVES), FLOATS)

    def _field(self, first_line: int, bits: int, quad: int, to_bit: int) -> Any:
        """A quad's bits in one plane, moved so that their lowest is `to_bit`."""
        builder = self._simd.builder
        field, line = divmod(quad, bits)
        pointer = self._line(first_line + line)
        # x86 can't shift single bytes. The mask removes what comes from a neighbour.
        distance = field * bits - to_bit
        shift = builder.lshr if distance > 0 else builder.shl
        shifted = shift(self._simd.load(pointer, SHORTS), splat(SHORTS, abs(distance)))
        return builder.and_(builder.bitcast(shifted, BYTES), splat(BYTES, 2**bits - 1 << to_bit))

    def _line(self, number: Any) -> Any:
        return self._simd.offset(self._start, (number, LINE_BYTES), (self._block.first_row, LANE_BYTES))

    def _times_multipliers(self, of_block: Any, field: int, group: int) -> Any:
        if not self._encoding.group:
            return of_block
        builder = self._simd.builder
        earlier_runs = (self._number, RUN // self._encoding.group * PANEL_ROWS)
        within_header = field, earlier_runs, group * PANEL_ROWS, self._block.first_row
        pointer = self._simd.offset(self._block.header, *within_header)
        multipliers = self._simd.load(pointer, ir.VectorType(INT8, LANES))
        return builder.fmul(of_block, builder.sitofp(multipliers, FLOATS))
