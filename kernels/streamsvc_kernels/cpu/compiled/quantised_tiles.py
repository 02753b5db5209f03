"""Emits the inner loop of a product with a quantised matrix: a tile of tokens times a band of three panels.

Weights are unpacked in registers, once for the whole tile. Within a group, products add up as integers. Each
group's sum is then scaled, and added to a float in memory. That goes in column order whatever the tile is,
so a token's result doesn't depend on its batch.

The loop is a function in a module of its own, which `linking.py` adds to a kernel.
"""

from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from streamsvc_kernels.constants import BAND_ROWS, PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import LANE_BYTES, LINE_BYTES, BlockLayout, InputLayout
from streamsvc_kernels.cpu.compiled.blocks import QUADS, Block, Run, unpacked_range
from streamsvc_kernels.cpu.compiled.byte_vectors import BYTES, INT8, INTS, dot_product_for, splat
from streamsvc_kernels.cpu.compiled.int8_inputs import PEDESTAL
from streamsvc_kernels.cpu.compiled.scalars import FLOAT, INT32, INT64, TARGET
from streamsvc_kernels.cpu.compiled.simd import FLOATS, LANES, VectorBuilder
from streamsvc_kernels.cpu.compiled.tiles import for_each_tile_size, in_register_order, pass_width
from streamsvc_kernels.encoding import RUN, Encoding

_HAS_FUSED_MULTIPLY_ADD = TARGET.has("fma") or TARGET.has("neon")


class BandProduct(NamedTuple):
    """The function's arguments, as LLVM values."""

    sums: Any  # points to the results, `[tokens, BAND_ROWS]` float32
    inputs: Any  # points to the first token's 32-bit words: its rounded runs, or float32 values for e4m3
    input_stride: Any  # words from one token to the next
    tokens: Any
    weights: Any  # points to the first byte of the band's first panel
    panel_stride: Any  # bytes from one of its panels to the next
    blocks: Any  # in a panel
    prefetch_distance: Any  # in bytes. Zero turns prefetching off.


_ARGUMENT_TYPES = BandProduct(
    sums=FLOAT.as_pointer(),
    inputs=INT32.as_pointer(),
    input_stride=INT64,
    tokens=INT64,
    weights=INT8.as_pointer(),
    panel_stride=INT64,
    blocks=INT64,
    prefetch_distance=INT64,
)


def band_product_function(encoding: Encoding) -> ir.Function:
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), _ARGUMENT_TYPES), "band_product")
    builder = ir.IRBuilder(function.append_basic_block())
    simd = VectorBuilder(None, builder)
    product = BandProduct(*function.args)
    pass_type = _FloatPass if encoding.levels == "e4m3" else _IntegerPass

    def emit_tile(tokens: int) -> None:
        width = pass_width(tokens, pass_type.spare_registers(encoding))
        with cgutils.for_range_slice(builder, INT64(0), INT64(BAND_ROWS), INT64(width * LANES)) as (row, _):
            pass_type(simd, encoding, product, tokens, first_row=row, width=width).emit()

    for_each_tile_size(builder, product.tokens, emit_tile)
    builder.ret_void()
    return function


class _Pass:
    """One walk over all columns, for as many vectors of a band's rows as fit in registers."""

    def __init__(
        self,
        simd: VectorBuilder,
        encoding: Encoding,
        product: BandProduct,
        tokens: int,
        first_row: Any,
        width: int,
    ) -> None:
        self.simd = simd
        self.encoding = encoding
        self.tokens = range(tokens)
        self.vectors = range(width)
        self.pairs = in_register_order(self.tokens, self.vectors)
        self._product = product
        self._layout = BlockLayout.of(encoding)
        self._first_row = INT64(0) if width * LANES == BAND_ROWS else first_row
        self._sums = simd.offset(product.sums, self._first_row)
        self._inputs: list[Any] = []  # for each token, a pointer to its words for the current run

    def emit(self) -> None:
        simd = self.simd
        builder = simd.builder
        product = self._product
        for token, vector in self.pairs:
            simd.store_value(splat(FLOATS, 0), self._sum_pointer(token, vector))
        rows = [builder.add(self._first_row, INT64(vector * LANES)) for vector in self.vectors]
        places = [
            (builder.udiv(row, INT64(PANEL_ROWS)), builder.urem(row, INT64(PANEL_ROWS))) for row in rows
        ]
        runs_in_block = self.encoding.block // RUN
        words = self.input_words()

        with cgutils.for_range(builder, product.blocks) as (block_number, _):
            in_first_panel = simd.offset(product.weights, (block_number, self._layout.block_bytes))
            blocks = [
                Block(simd, self.encoding, simd.offset(in_first_panel, (panel, product.panel_stride)), row)
                for panel, row in places
            ]
            with cgutils.for_range(builder, INT64(runs_in_block)) as (run_number, _):
                inputs = simd.offset(
                    product.inputs, (block_number, runs_in_block * words), (run_number, words)
                )
                self._inputs = [simd.offset(inputs, (token, product.input_stride)) for token in self.tokens]
                runs = [Run(block, run_number) for block in blocks]
                self._prefetch(runs[:: PANEL_ROWS // LANES])
                self.multiply_run(runs)

    def input_words(self) -> int:
        """How many a token has for each run."""
        raise NotImplementedError

    def multiply_run(self, runs: list[Run]) -> None:
        raise NotImplementedError

    def load_input(self, token: int, *word_terms: Any, as_type: Any) -> Any:
        """One word of a token's run, in every lane."""
        pointer = self.simd.offset(self._inputs[token], *word_terms)
        return self.simd.builder.bitcast(self.simd.broadcast(pointer), as_type)

    def add_to_sum(self, token: int, vector: int, *factor_pairs: tuple[Any, Any]) -> None:
        pointer = self._sum_pointer(token, vector)
        total = self.simd.load(pointer, FLOATS)
        for a, b in factor_pairs:
            total = self.simd.multiply_add(a, b, total)
        self.simd.store_value(total, pointer)

    def _sum_pointer(self, token: int, vector: int) -> Any:
        return self.simd.offset(self._sums, token * BAND_ROWS + vector * LANES)

    def _prefetch(self, runs: list[Run]) -> None:
        """Further on in each of these runs' panels, ask for as many bytes as a run takes."""
        builder = self.simd.builder
        distance = self._product.prefetch_distance
        with builder.if_then(builder.icmp_signed("!=", distance, INT64(0))):
            for run in runs:
                for line in range(0, self._layout.first_run + self._layout.run_bytes, LINE_BYTES):
                    self.simd.prefetch(self.simd.offset(run.start, distance, line))


class _IntegerPass(_Pass):
    @staticmethod
    def spare_registers(encoding: Encoding) -> int:
        _, largest_code = unpacked_range(encoding)
        return dot_product_for(largest_code).spare_registers

    def input_words(self) -> int:
        return InputLayout.of(self.encoding).words

    def multiply_run(self, runs: list[Run]) -> None:
        layout = InputLayout.of(self.encoding)
        for group in range(layout.groups):
            totals = self._dot_products(runs, layout, group)
            scales = [run.scales(group) for run in runs]
            offsets = [run.offsets(group) for run in runs if self.encoding.offset_type]
            for token in self.tokens:
                load_float = partial(self.load_input, token, as_type=FLOATS)
                input_scale = load_float(layout.scale)
                correction = load_float(layout.correction)
                input_sum = load_float(layout.sums + group) if offsets else None
                for vector in self.vectors:
                    terms = [(self._scaled(totals[token, vector], input_scale, correction), scales[vector])]
                    if offsets:
                        terms.append((input_sum, offsets[vector]))
                    self.add_to_sum(token, vector, *terms)

    def _dot_products(self, runs: list[Run], layout: InputLayout, group: int) -> dict[tuple[int, int], Any]:
        """One group's integer sums, for each token and vector."""
        simd = self.simd
        _, largest_code = unpacked_range(self.encoding)
        dot = dot_product_for(largest_code)

        def loader(word: int, as_type: Any) -> Any:
            return cache(lambda token: self.load_input(token, word, as_type=as_type))

        def unpacker(quad: int) -> Any:
            return cache(lambda vector: dot.prepare(simd, runs[vector].codes(quad)))

        start_of = loader(layout.starts + group, INTS)
        totals = {(token, vector): dot.begin(partial(start_of, token)) for token, vector in self.pairs}
        group_quads = QUADS // layout.groups
        for quad in range(group * group_quads, (group + 1) * group_quads):
            simd.forget_loads()  # loading packed codes again is cheaper than keeping them in a register
            weights_of = unpacker(quad)
            inputs_of = loader(quad, BYTES)
            for token, vector in self.pairs:
                total = totals[token, vector]
                totals[token, vector] = dot.add(simd, total, weights_of(vector), inputs_of(token))
        return {
            (token, vector): dot.end(simd, total, partial(start_of, token))
            for (token, vector), total in totals.items()
        }

    def _scaled(self, total: Any, scale: Any, correction: Any) -> Any:
        """An integer sum times its inputs' scale. Both ways round once, so they give the same float."""
        builder = self.simd.builder
        on_pedestal = builder.bitcast(total, FLOATS)
        if _HAS_FUSED_MULTIPLY_ADD:
            return self.simd.call(f"llvm.fma.v{LANES}f32", FLOATS, [on_pedestal, scale, correction])
        return builder.fmul(builder.fsub(on_pedestal, splat(FLOATS, PEDESTAL)), scale)


class _FloatPass(_Pass):
    """8-bit floats have no int8 form, so they are widened and meet float32 inputs."""

    @staticmethod
    def spare_registers(encoding: Encoding) -> int:
        return 2

    def input_words(self) -> int:
        return RUN

    def multiply_run(self, runs: list[Run]) -> None:
        simd = self.simd
        totals = {pair: simd.variable(splat(FLOATS, 0)) for pair in self.pairs}
        with cgutils.for_range(simd.builder, INT64(QUADS)) as (quad, _):
            for column in range(LANE_BYTES):
                simd.forget_loads()
                weights = [run.levels(run.whole_bytes(quad), column) for run in runs]
                for token in self.tokens:
                    factor = self.load_input(token, (quad, LANE_BYTES), column, as_type=FLOATS)
                    for vector in self.vectors:
                        simd.add_products(totals[token, vector], weights[vector], factor)
        for (token, vector), total in totals.items():
            self.add_to_sum(token, vector, (simd.builder.load(total), runs[vector].scales(0)))
