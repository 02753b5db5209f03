"""Where the CPU keeps each number of a quantised matrix, and of its int8 inputs.

The Python that packs a matrix and the compiled code that reads it both take their offsets from here.

A matrix is cut into panels of 16 rows. A panel is one stream of bytes: its blocks, in order. A block has its
floats, and then its runs of 32 columns. A run has its groups' multipliers, and then its codes. Each field is
stored for all 16 rows together, so one vector load gives each row a lane. Codes go four consecutive bytes
to a row, which is what the processors' 8-bit dot products take in a 32-bit lane.
"""

from typing import NamedTuple

from streamsvc_kernels.constants import PANEL_ROWS
from streamsvc_kernels.encoding import RUN, Encoding

LANE_BYTES = 4
LINE_BYTES = PANEL_ROWS * LANE_BYTES  # a plane of `b` bits takes `b` such lines in each run

_FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, None: 0}


class BlockLayout(NamedTuple):
    """Offsets are in bytes."""

    # From the start of a block, where its scales are:
    offsets: int
    first_run: int
    block_bytes: int
    # From the start of a run, where its groups' scales are:
    group_offsets: int
    low_plane: int
    high_plane: int
    run_bytes: int

    @classmethod
    def of(cls, encoding: Encoding) -> "BlockLayout":
        offsets = PANEL_ROWS * _FLOAT_BYTES[encoding.scale_type]
        first_run = offsets + PANEL_ROWS * _FLOAT_BYTES[encoding.offset_type]
        multiplier_bytes = PANEL_ROWS * RUN // encoding.group if encoding.group else 0
        low_plane = multiplier_bytes * (2 if encoding.offset_type else 1)
        run_bytes = low_plane + encoding.bits * LINE_BYTES
        return cls(
            offsets=offsets,
            first_run=first_run,
            block_bytes=first_run + encoding.block // RUN * run_bytes,
            group_offsets=multiplier_bytes,
            low_plane=low_plane,
            high_plane=low_plane + encoding.low_bits * LINE_BYTES,
            run_bytes=run_bytes,
        )


class InputLayout(NamedTuple):
    """A run of 32 inputs, as 32-bit words. It opens with their int8 values, and the rest is listed here.

    `compiled/int8_inputs.py` says what each word is for. Offsets are in words.
    """

    groups: int  # the groups that the matrix has in a run
    scale: int
    correction: int
    starts: int  # one for each group
    sums: int  # one for each group, if the matrix has offsets
    words: int

    @classmethod
    def of(cls, encoding: Encoding) -> "InputLayout":
        groups = RUN // (encoding.group or RUN)
        scale = RUN // LANE_BYTES
        starts = scale + 2
        sums = starts + groups
        words = sums + (groups if encoding.offset_type else 0)
        return cls(groups=groups, scale=scale, correction=scale + 1, starts=starts, sums=sums, words=words)
