"""What the numbers of a quantised matrix mean. Every file format is repacked into one of these, losslessly.

Each weight has a small unsigned *code*. Columns are cut into *blocks*, and in each row

    weight = scale * level(code) + offset

with one scale, and perhaps one offset, for each block. In a two-level encoding a block is cut into *groups*.
Each group then has a byte that multiplies the block's scale, and another that multiplies its offset.

Importing this does not load torch, since the CPU's kernel compiler needs it.
"""

from typing import Literal, NamedTuple

RUN = 32  # the columns whose codes are packed together. A block is a whole number of runs.
MAX_BLOCK = 256

FloatType = Literal["float16", "bfloat16", "float32"]
Levels = Literal["integer", "iq4_nl", "e2m1", "e4m3"]

# The level of each 4-bit code, where levels are unevenly spaced. E2M1's are doubled, to be integers.
LEVEL_TABLES: dict[Levels, tuple[int, ...]] = {
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e2m1": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}


class Encoding(NamedTuple):
    bits: int  # of a code: 4, 5, 6 or 8
    block: int  # its columns: 32, 64, 128 or 256
    # An integer level is `code - zero`. For e4m3, the code is an 8-bit float. The others have a table.
    levels: Levels = "integer"
    zero: int = 0
    scale_type: FloatType = "float16"
    offset_type: FloatType | None = None  # None if there are no offsets
    group: int | None = None  # its columns, 16 or 32. None for an encoding with one level.

    @property
    def low_bits(self) -> int:
        """A code of 5 or 6 bits is stored in two *planes*: its low four bits, and the rest."""
        return 8 if self.bits == 8 else 4

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits


def largest_block(columns: int) -> int:
    """The largest block that divides this many columns, which must be a whole number of runs."""
    return min(columns & -columns, MAX_BLOCK)
