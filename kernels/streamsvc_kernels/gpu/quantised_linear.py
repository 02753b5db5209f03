"""`x @ weights.T` for a quantised matrix and few tokens, where the cost is that of reading the weights.

A program unpacks tiles of BLOCK_ROWS rows in registers, and multiplies them with 16-bit inputs. The weights
are the left operand, since tensor cores want that one tall and allow the other to be narrow.

A matrix with few rows would leave most of the card idle, so its columns are cut into splits. The grid is
(block of tokens, block of rows, split). Each split writes float32 sums to `[splits, T, rows]`, and a second
kernel adds them in order. Atomic additions would save that launch, but their results vary from run to run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from streamsvc_kernels.gpu.unpacking import load_weights, matrix_arguments
from streamsvc_kernels.quantised import QuantisedRows


class BlockShape(NamedTuple):
    """What one program computes."""

    tokens: int
    rows: int
    target_programs: int  # about as many as an H100 runs at once


# The kernel is compiled for these two. The second has more rows, which share each read of the inputs.
SMALL_BLOCK = BlockShape(tokens=16, rows=64, target_programs=512)
LARGE_BLOCK = BlockShape(tokens=64, rows=128, target_programs=256)
WARP_ROWS = 16  # the rows of one tensor core instruction
TILE_ROW_BYTES = 64  # of the low plane: one 16-byte load by each of four threads
MAX_SPLITS = 8
MIN_SPLIT_COLUMNS = 256
SUM_BLOCK = 512


@triton.jit
def _to_operand_order(tile: tl.tensor) -> tl.tensor:
    """Renumber a tile's rows and columns, so that each weight is already in the thread that needs it.

    Otherwise the tile would pass through shared memory, at four times its packed size. As it is loaded, a
    thread has a quarter of a row, and a warp has eight rows in each half of the tile. Tensor cores want
    every fourth pair of columns in a thread, and 16 neighbouring rows in a warp. The next two functions
    make up for the renumbering, so the result is right however Triton places the tile.
    """
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    # The axes are the half, the warp, its row, the thread, its pair of columns, and the column.
    by_thread = tile.reshape(2, ROWS // 16, 8, 4, COLUMNS // 8, 2)
    return by_thread.permute(1, 0, 2, 4, 3, 5).reshape(ROWS, COLUMNS)


@triton.jit
def _rows_in_load_order(ROWS: tl.constexpr) -> tl.tensor:
    """The rows to load, so that `_to_operand_order` leaves them in order."""
    places = tl.arange(0, ROWS)
    half = places // (ROWS // 2)
    warp = places % (ROWS // 2) // 8
    return warp * 16 + half * 8 + places % 8


@triton.jit
def _columns_in_operand_order(COLUMNS: tl.constexpr) -> tl.tensor:
    """The column that `_to_operand_order` moves to each place. The inputs are loaded in this order."""
    places = tl.arange(0, COLUMNS)
    thread = places // 2 % 4
    pair = places // 8
    columns = thread * (COLUMNS // 4) + pair * 2 + places % 2
    return tl.max_contiguous(tl.multiple_of(columns, 2), 2)


@triton.jit(
    do_not_specialize=["token_count", "row_count", "out_stride", "tiles", "split_tiles"],
    do_not_specialize_on_alignment=["bias", "out"],
)
def quantised_linear_kernel(
    x: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor,
    token_count: tl.int32,
    row_count: tl.int32,
    out_stride: tl.int32,
    split_tiles: tl.int32,
    low_plane: tl.tensor,
    high_plane: tl.tensor | None,
    scales: tl.tensor,
    offsets: tl.tensor | None,
    group_scales: tl.tensor | None,
    group_offsets: tl.tensor | None,
    tiles: tl.int32,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO: tl.constexpr,
    E4M3: tl.constexpr,
    TABLE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    # Tokens are the fastest axis, so the programs that share weights run together and read them once.
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = tl.program_id(2)
    # Rows and tokens past the end repeat the last, and are not stored.
    read_rows = tl.program_id(1) * BLOCK_ROWS + _rows_in_load_order(BLOCK_ROWS)
    read_rows = tl.minimum(read_rows, row_count - 1).to(tl.int64)
    read_tokens = tl.minimum(tokens, token_count - 1)
    columns = _columns_in_operand_order(TILE_COLUMNS)
    first_inputs = x + read_tokens[None, :] * tiles * TILE_COLUMNS + columns[:, None]

    sums = tl.zeros((BLOCK_ROWS, BLOCK_TOKENS), tl.float32)
    for tile in range(split * split_tiles, tl.minimum((split + 1) * split_tiles, tiles)):
        inputs = tl.load(first_inputs + tile * TILE_COLUMNS)
        weights = load_weights(
            low_plane, high_plane, scales, offsets, group_scales, group_offsets,
            read_rows, tile, tiles,
            BITS, BLOCK, GROUP, ZERO, E4M3, TABLE, TILE_COLUMNS,
        )  # fmt: skip
        sums = tl.dot(_to_operand_order(weights.to(inputs.dtype)), inputs, sums)

    if bias is not None:
        sums += tl.load(bias + rows, (rows < row_count) & (split == 0), 0.0).to(tl.float32)[:, None]
    in_bounds = (rows < row_count)[:, None] & (tokens < token_count)[None, :]
    if tl.num_programs(2) == 1:
        tl.store(out + tokens[None, :] * out_stride + rows[:, None], sums, in_bounds)
    else:
        partial_rows = split * token_count + tokens
        tl.store(partials + partial_rows[None, :] * row_count + rows[:, None], sums, in_bounds)


@triton.jit(do_not_specialize=["splits", "row_count", "out_stride"], do_not_specialize_on_alignment=["out"])
def sum_splits_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    row_count: tl.int32,
    out_stride: tl.int32,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (token, block of rows)."""
    token = tl.program_id(0)
    rows = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):  # unrolled, so that the loads overlap
        partial_row = split * tl.num_programs(0) + token
        sums += tl.load(partials + partial_row * row_count + rows, (rows < row_count) & (split < splits), 0.0)
    tl.store(out + token * out_stride + rows, sums, rows < row_count)


def quantised_linear(x: Tensor, weight: QuantisedRows, bias: Tensor | None, out: Tensor) -> None:
    """`x` is contiguous, and in the order of the stored columns. `out` may be a slice of wider rows."""
    token_count = len(x)
    block = SMALL_BLOCK if token_count <= SMALL_BLOCK.tokens else LARGE_BLOCK
    token_blocks = triton.cdiv(token_count, block.tokens)
    row_blocks = triton.cdiv(weight.rows, block.rows)
    matrix = matrix_arguments(weight, max_tile_columns=TILE_ROW_BYTES * 8 // weight.encoding.low_bits)

    splits_to_fill_card = block.target_programs // (token_blocks * row_blocks)
    most_splits = max(min(splits_to_fill_card, weight.columns // MIN_SPLIT_COLUMNS, MAX_SPLITS), 1)
    split_tiles = triton.cdiv(matrix["tiles"], most_splits)
    splits = triton.cdiv(matrix["tiles"], split_tiles)
    partials = x.new_empty((splits, token_count, weight.rows) if splits > 1 else (1,), dtype=torch.float32)
    quantised_linear_kernel[token_blocks, row_blocks, splits](
        x,
        bias,
        out,
        partials,
        token_count,
        weight.rows,
        out.stride(0),
        split_tiles,
        **matrix,
        BLOCK_ROWS=block.rows,
        BLOCK_TOKENS=block.tokens,
        num_warps=block.rows // WARP_ROWS,
    )
    if splits > 1:
        sum_splits_kernel[token_count, triton.cdiv(weight.rows, SUM_BLOCK)](
            partials, out, splits, weight.rows, out.stride(0), MAX_SPLITS=MAX_SPLITS, BLOCK=SUM_BLOCK
        )
