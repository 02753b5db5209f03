"""What every format here amounts to once it is unpacked, and its conversion to `QuantisedRows`.

    weight[row, column] = scales[row, group] * (level(codes[row, column]) - zero_points[row, group])

where `group` is `column_groups[column]`.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from streamsvc.engine.loading.checkpoint import StoredTensor
from streamsvc_kernels.encoding import RUN, Encoding, FloatType, Levels, largest_block
from streamsvc_kernels.quantised import QuantisedRows


@dataclass(frozen=True, kw_only=True)
class GroupedCodes:
    codes: Tensor  # [rows, columns] uint8
    bits: int
    levels: Levels = "integer"
    scales: Tensor  # [rows, groups]
    column_groups: Tensor  # [columns] int64
    zero_points: Tensor | None = None  # [rows, groups] uint8. Without them, integers centre on zero.

    def to_matrix(self) -> StoredTensor:
        """It is expanded to float32 only if its groups can't be cut into runs of 32 columns."""
        sorted_groups, order = self.column_groups.sort(stable=True)
        block = _block_within_groups(sorted_groups)
        if block is None:
            return self._expand()

        block_groups = sorted_groups[::block]
        scales = self.scales[:, block_groups]
        zero = self._common_zero()
        offsets = None
        if self.zero_points is not None and (self.zero_points != zero).any():
            offsets = (zero - self.zero_points[:, block_groups].float()) * scales.float()
        encoding = Encoding(
            self.bits,
            block,
            self.levels,
            zero,
            scale_type=cast(FloatType, str(scales.dtype).removeprefix("torch.")),
            offset_type=None if offsets is None else "float32",
        )
        if torch.equal(sorted_groups, self.column_groups):
            return QuantisedRows.from_codes(encoding, self.codes.contiguous(), scales=scales, offsets=offsets)
        codes = self.codes.gather(1, order.expand_as(self.codes))
        return QuantisedRows.from_codes(
            encoding, codes, scales=scales, offsets=offsets, input_order=order.int()
        )

    def _common_zero(self) -> int:
        """The zero point that all groups share. If they differ, it is the middle code."""
        if self.levels != "integer":
            return 0
        if self.zero_points is not None and self.zero_points.min() == self.zero_points.max():
            return int(self.zero_points.min())
        return 1 << self.bits - 1

    def _expand(self) -> Tensor:
        if self.levels == "e4m3":
            levels = self.codes.view(torch.float8_e4m3fn).float()
        elif self.zero_points is None:
            levels = self.codes.float() - self._common_zero()
        else:
            levels = self.codes.float() - self.zero_points[:, self.column_groups]
        return levels * self.scales[:, self.column_groups]


def _block_within_groups(sorted_groups: Tensor) -> int | None:
    """The largest block that never spans two groups, if there is one."""
    block = largest_block(len(sorted_groups))
    while block >= RUN:
        if torch.equal(sorted_groups[::block], sorted_groups[block - 1 :: block]):
            return block
        block //= 2
    return None
