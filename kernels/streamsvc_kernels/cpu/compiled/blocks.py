"""Emits the code that unpacks a quantised panel, whose layout is in `block_layout.py`.

A *vector* of rows is a panel's 16 on a processor with 512-bit registers, and half of them on others.
A *quad* is four consecutive columns, which share a lane.
"""

from typing import Any

from llvmlite import ir

from streamsvc_kernels.constants import PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import LANE_BYTES, LINE_BYTES, BlockLayout
from streamsvc_kernels.cpu.compiled.byte_vectors import BYTES, INT8, INTS, SHORTS, look_up, splat
from streamsvc_kernels.cpu.compiled.scalars import INT16
from streamsvc_kernels.cpu.compiled.simd import FLOATS, LANES, VectorBuilder
from streamsvc_kernels.encoding import LEVEL_TABLES, RUN, Encoding, FloatType

QUADS = RUN // LANE_BYTES  # in a run

_HALVES = ir.VectorType(ir.HalfType(), LANES)
_LANE_SHORTS = ir.VectorType(INT16, LANES)
_E4M3_TO_HALF_BIAS = 2.0**8  # the two types' exponents have biases of 7 and 15


def unpacked_range(encoding: Encoding) -> tuple[int, int]:
    """The zero of the bytes that `Run.codes` gives, and the largest of them."""
    if table := LEVEL_TABLES.get(encoding.levels):
        return -min(table), max(table) - min(table)
    return encoding.zero, 2**encoding.bits - 1


class Block:
    """One block of one vector of rows. Its floats are loaded at once."""

    def __init__(self, simd: VectorBuilder, encoding: Encoding, start: Any, first_row: Any) -> None:
        self.simd = simd
        self.encoding = encoding
        self.layout = BlockLayout.of(encoding)
        self.start = start  # a pointer to the block's first byte
        self.first_row = first_row  # within the panel
        self.scales = self._load_floats(0, encoding.scale_type)
        self.offsets = encoding.offset_type and self._load_floats(self.layout.offsets, encoding.offset_type)
        if encoding.levels == "e4m3":
            self.scales = simd.builder.fmul(self.scales, splat(FLOATS, _E4M3_TO_HALF_BIAS))

    def _load_floats(self, field: int, float_type: FloatType) -> Any:
        builder = self.simd.builder
        element_bytes = 4 if float_type == "float32" else 2
        pointer = self.simd.offset(self.start, field, (self.first_row, element_bytes))
        if float_type == "float32":
            return self.simd.load(pointer, FLOATS)
        if float_type == "float16":
            return builder.fpext(self.simd.load(pointer, _HALVES), FLOATS)
        bits = builder.zext(self.simd.load(pointer, _LANE_SHORTS), INTS)
        return builder.bitcast(builder.shl(bits, splat(INTS, 16)), FLOATS)


class Run:
    """One run of a block."""

    def __init__(self, block: Block, number: Any) -> None:
        self._block = block
        self._simd = block.simd
        self._encoding = block.encoding
        self._layout = block.layout
        self.start = self._simd.offset(block.start, block.layout.first_run, (number, block.layout.run_bytes))

    def scales(self, group: int) -> Any:
        return self._times_multipliers(self._block.scales, 0, group)

    def offsets(self, group: int) -> Any:
        return self._times_multipliers(self._block.offsets, self._layout.group_offsets, group)

    def codes(self, quad: int) -> Any:
        """Unsigned bytes. A level from a table is raised by the zero of `unpacked_range`."""
        encoding = self._encoding
        if encoding.bits == 8:
            return self.whole_bytes(quad)
        codes = self._field(self._layout.low_plane, encoding.low_bits, quad, to_bit=0)
        if encoding.high_bits:
            high = self._field(self._layout.high_plane, encoding.high_bits, quad, to_bit=encoding.low_bits)
            codes = self._simd.builder.or_(codes, high)
        if table := LEVEL_TABLES.get(encoding.levels):
            codes = look_up(self._simd, [level - min(table) for level in table], codes)
        return codes

    def whole_bytes(self, quad: Any) -> Any:
        """`codes` for an encoding of 8 bits, where the quad may be a loop's variable."""
        return self._simd.load(self._line(self._layout.low_plane, quad), BYTES)

    def levels(self, quad_codes: Any, column: int) -> Any:
        """One column of a quad, as floats. For e4m3, `Block` makes up a missing factor in its scales."""
        builder = self._simd.builder
        codes = self._simd.pick(quad_codes, range(column, BYTES.count, LANE_BYTES))
        if self._encoding.levels != "e4m3":
            zero, _ = unpacked_range(self._encoding)
            return builder.fsub(builder.uitofp(codes, FLOATS), splat(FLOATS, zero))
        # The sign goes to bit 15 and the rest to bits 13 to 7. As a float16, even a subnormal is then right.
        shifted = builder.shl(builder.sext(codes, _LANE_SHORTS), splat(_LANE_SHORTS, 7))
        halves = builder.and_(shifted, splat(_LANE_SHORTS, 0xBF80))
        return builder.fpext(builder.bitcast(halves, _HALVES), FLOATS)

    def _field(self, plane: int, bits: int, quad: int, to_bit: int) -> Any:
        """A quad's bits in one plane, moved so that their lowest is `to_bit`."""
        builder = self._simd.builder
        field, line = divmod(quad, bits)
        pointer = self._line(plane, line)
        # x86 can't shift single bytes. The mask removes what comes from a neighbour.
        distance = field * bits - to_bit
        shift = builder.lshr if distance > 0 else builder.shl
        shifted = shift(self._simd.load(pointer, SHORTS), splat(SHORTS, abs(distance)))
        return builder.and_(builder.bitcast(shifted, BYTES), splat(BYTES, 2**bits - 1 << to_bit))

    def _line(self, plane: int, number: Any) -> Any:
        return self._simd.offset(self.start, plane, (number, LINE_BYTES), (self._block.first_row, LANE_BYTES))

    def _times_multipliers(self, of_block: Any, field: int, group: int) -> Any:
        if not self._encoding.group:
            return of_block
        builder = self._simd.builder
        pointer = self._simd.offset(self.start, field + group * PANEL_ROWS, self._block.first_row)
        multipliers = self._simd.load(pointer, ir.VectorType(INT8, LANES))
        return builder.fmul(of_block, builder.sitofp(multipliers, FLOATS))
