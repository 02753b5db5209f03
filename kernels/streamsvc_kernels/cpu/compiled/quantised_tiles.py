"""Emits the inner loop of a product with a quantised matrix: a tile of tokens times a band of three panels.

Weights are unpacked in registers, once for the whole tile. Within a group, products add up as integers. Each
group's sum is then scaled, and added to a float in memory. That goes in column order whatever the tile is,
so a token's result doesn't depend on its batch.

Nothing here depends on Numba's view of the arguments, so a test can compile the loop for another processor.
"""

from functools import cache, partial
from typing import Any, NamedTuple

from numba.core import cgutils

from streamsvc_kernels.constants import BAND_ROWS, PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import LINE_BYTES, BlockLayout, InputLayout
from streamsvc_kernels.cpu.compiled.blocks import QUADS, Block, Run, unpacked_range
from streamsvc_kernels.cpu.compiled.byte_vectors import BYTES, INTS, dot_product_for, splat
from streamsvc_kernels.cpu.compiled.int8_inputs import PEDESTAL
from streamsvc_kernels.cpu.compiled.scalars import INT64, TARGET
from streamsvc_kernels.cpu.compiled.simd import FLOATS, LANES, VectorBuilder
from streamsvc_kernels.cpu.compiled.tiles import for_each_tile_size, in_register_order, pass_width
from streamsvc_kernels.encoding import RUN, Encoding

_BAND_VECTORS = BAND_ROWS // LANES
_HAS_FUSED_MULTIPLY_ADD = TARGET.has("fma") or TARGET.has("neon")


class BandProduct(NamedTuple):
    """The loop's arguments, as LLVM values."""

    sums: Any  # points to the results, `[tokens, BAND_ROWS]` float32
    inputs: Any  # points to the first token's 32-bit words: its rounded runs, or float32 values for e4m3
    input_stride: Any  # words from one token to the next
    tokens: Any
    panels: tuple[Any, ...]  # pointers to the first byte of each
    blocks: Any  # in a panel
    prefetch_distance: Any  # in bytes. Zero turns prefetching off.


def emit_band_product(simd: VectorBuilder, encoding: Encoding, product: BandProduct) -> None:
    pass_type = _FloatPass if encoding.levels == "e4m3" else _IntegerPass

    def emit_tile(tokens: int) -> None:
        width = pass_width(tokens, pass_type.spare_registers(encoding))
        for first in range(0, _BAND_VECTORS, width):
            pass_type(simd, encoding, product, range(tokens), range(first, first + width)).emit()

    for_each_tile_size(simd.builder, product.tokens, emit_tile)


class _Pass:
    """One walk over all columns, for as many of a band's vectors of rows as fit in registers."""

    def __init__(
        self, simd: VectorBuilder, encoding: Encoding, product: BandProduct, tokens: range, vectors: range
    ) -> None:
        self.simd = simd
        self.encoding = encoding
        self.product = product
        self.tokens = tokens
        self.vectors = vectors
        self.pairs = in_register_order(tokens, vectors)

    def emit(self) -> None:
        builder = self.simd.builder
        runs_in_block = INT64(self.encoding.block // RUN)
        for token, vector in self.pairs:
            self.simd.store_value(splat(FLOATS, 0), self._sum_pointer(token, vector))
        with cgutils.for_range(builder, self.product.blocks) as (block_number, _):
            blocks = {vector: self._block(vector, block_number) for vector in self.vectors}
            with cgutils.for_range(builder, runs_in_block) as (run_number, _):
                runs = {vector: Run(block, run_number) for vector, block in blocks.items()}
                self._prefetch(runs)
                self.multiply_run(runs, builder.add(builder.mul(block_number, runs_in_block), run_number))

    def multiply_run(self, runs: dict[int, Run], run_number: Any) -> None:
        raise NotImplementedError

    def load_input(self, token: int, *word_terms: Any, as_type: Any) -> Any:
        """One word of a token's input, in every lane."""
        pointer = self.simd.offset(self.product.inputs, (token, self.product.input_stride), *word_terms)
        return self.simd.builder.bitcast(self.simd.broadcast(pointer), as_type)

    def add_to_sum(self, token: int, vector: int, *factor_pairs: tuple[Any, Any]) -> None:
        pointer = self._sum_pointer(token, vector)
        total = self.simd.load(pointer, FLOATS)
        for a, b in factor_pairs:
            total = self.simd.multiply_add(a, b, total)
        self.simd.store_value(total, pointer)

    def _sum_pointer(self, token: int, vector: int) -> Any:
        return self.simd.offset(self.product.sums, token * BAND_ROWS + vector * LANES)

    def _block(self, vector: int, number: Any) -> Block:
        panel, first_row = divmod(vector * LANES, PANEL_ROWS)
        block_bytes = BlockLayout.of(self.encoding).block_bytes
        start = self.simd.offset(self.product.panels[panel], (number, block_bytes))
        return Block(self.simd, self.encoding, start, first_row)

    def _prefetch(self, runs: dict[int, Run]) -> None:
        """For each panel that this pass is the first to read, ask for as many bytes as a run takes."""
        builder = self.simd.builder
        layout = BlockLayout.of(self.encoding)
        distance = self.product.prefetch_distance
        with builder.if_then(builder.icmp_signed("!=", distance, INT64(0))):
            for vector, run in runs.items():
                if vector * LANES % PANEL_ROWS == 0:
                    for line in range(0, layout.first_run + layout.run_bytes, LINE_BYTES):
                        self.simd.prefetch(self.simd.offset(run.start, distance, line))


class _IntegerPass(_Pass):
    @staticmethod
    def spare_registers(encoding: Encoding) -> int:
        _, largest_code = unpacked_range(encoding)
        return dot_product_for(largest_code).spare_registers

    def multiply_run(self, runs: dict[int, Run], run_number: Any) -> None:
        layout = InputLayout.of(self.encoding)

        def word(token: int, offset: int, as_type: Any) -> Any:
            return self.load_input(token, (run_number, layout.words), offset, as_type=as_type)

        for group in range(layout.groups):
            totals = self._dot_products(runs, word, layout, group)
            scales = {vector: run.scales(group) for vector, run in runs.items()}
            offsets = {
                vector: run.offsets(group) for vector, run in runs.items() if self.encoding.offset_type
            }
            for token in self.tokens:
                input_scale = word(token, layout.scale, FLOATS)
                correction = word(token, layout.correction, FLOATS)
                input_sum = word(token, layout.sums + group, FLOATS) if offsets else None
                for vector in self.vectors:
                    terms = [(self._scaled(totals[token, vector], input_scale, correction), scales[vector])]
                    if offsets:
                        terms.append((input_sum, offsets[vector]))
                    self.add_to_sum(token, vector, *terms)

    def _dot_products(
        self, runs: dict[int, Run], word: Any, layout: InputLayout, group: int
    ) -> dict[tuple[int, int], Any]:
        """One group's integer sums, for each token and vector."""
        simd = self.simd
        _, largest_code = unpacked_range(self.encoding)
        dot = dot_product_for(largest_code)
        start_of = {token: cache(partial(word, token, layout.starts + group, INTS)) for token in self.tokens}
        totals = {(token, vector): dot.begin(start_of[token]) for token, vector in self.pairs}
        group_quads = QUADS // layout.groups
        for quad in range(group * group_quads, (group + 1) * group_quads):
            simd.forget_loads()  # loading packed codes again is cheaper than keeping them in a register
            weights_of = cache(lambda vector, quad=quad: dot.prepare(simd, runs[vector].codes(quad)))
            inputs_of = cache(partial(word, offset=quad, as_type=BYTES))
            for token, vector in self.pairs:
                total = totals[token, vector]
                totals[token, vector] = dot.add(simd, total, weights_of(vector), inputs_of(token))
        return {pair: dot.end(simd, total, start_of[pair[0]]) for pair, total in totals.items()}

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

    def multiply_run(self, runs: dict[int, Run], run_number: Any) -> None:
        totals = dict.fromkeys(self.pairs, splat(FLOATS, 0))
        for column in range(RUN):
            self.simd.forget_loads()
            weights_of = cache(lambda vector, column=column: runs[vector].float_levels(column))
            input_of = cache(lambda token, column=column: self._input(token, run_number, column))
            for token, vector in self.pairs:
                total = totals[token, vector]
                totals[token, vector] = self.simd.multiply_add(weights_of(vector), input_of(token), total)
        for (token, vector), total in totals.items():
            self.add_to_sum(token, vector, (total, runs[vector].scales(0)))

    def _input(self, token: int, run_number: Any, column: int) -> Any:
        return self.load_input(token, (run_number, RUN), column, as_type=FLOATS)
