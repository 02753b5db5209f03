"""A quantised matrix in row order. Checkpoints yield these, Triton reads them, and the CPU repacks them.

`encoding.py` says what the numbers mean. Here each kind of number is a tensor of its own, with a row for each
row of the matrix.

Codes are packed a run of 32 columns at a time. In a plane of `b` bits a run takes `4 * b` bytes, and byte `j`
holds the columns `j`, `j + 4 * b`, `j + 8 * b` and so on, from its lowest bits up.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Self

import torch
from torch import Tensor

from streamsvc_kernels.encoding import LEVEL_TABLES, RUN, Encoding
from streamsvc_kernels.matrix import Matrix

_UNPACKED_WEIGHTS = 2**24  # at one time. Each takes about 13 bytes meanwhile.
_ROW_TENSORS = ("low_plane", "high_plane", "scales", "offsets", "group_scales", "group_offsets")


@dataclass(frozen=True, eq=False)
class QuantisedRows(Matrix):
    encoding: Encoding
    low_plane: Tensor  # [rows, columns * low_bits / 8] uint8
    scales: Tensor  # [rows, blocks]
    high_plane: Tensor | None = None  # [rows, columns * high_bits / 8] uint8
    offsets: Tensor | None = None  # [rows, blocks]
    group_scales: Tensor | None = None  # [rows, groups] int8
    group_offsets: Tensor | None = None  # [rows, groups] int8, if there are both groups and offsets
    # [columns] int32: which input each stored column multiplies. GPTQ may group its columns out of order.
    input_order: Tensor | None = None

    @classmethod
    def from_codes(cls, encoding: Encoding, codes: Tensor, **others: Tensor | None) -> Self:
        """`codes` is `[rows, columns]` uint8. `others` are the fields beside the planes."""
        planes = {"low_plane": codes}
        if encoding.high_bits:
            planes = {"low_plane": codes & 15, "high_plane": pack_plane(codes >> 4, encoding.high_bits)}
        planes["low_plane"] = pack_plane(planes["low_plane"], encoding.low_bits)
        return cls(encoding, **planes, **others)  # type: ignore[arg-type]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Matrices one above the other. Each must be able to `join` the first."""
        if len(parts) == 1:
            return parts[0]
        tensors = [part.row_tensors() for part in parts]
        joined = {name: torch.cat([part[name] for part in tensors]) for name in tensors[0]}
        return replace(parts[0], **joined)  # type: ignore[arg-type]

    @property
    def rows(self) -> int:
        return len(self.low_plane)

    @property
    def columns(self) -> int:
        return self.low_plane.shape[1] * 8 // self.encoding.low_bits

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.row_tensors().values())

    def row_tensors(self) -> dict[str, Tensor]:
        """The fields that have a row for each of the matrix's, by name."""
        return {name: tensor for name in _ROW_TENSORS if (tensor := getattr(self, name)) is not None}

    def can_join(self, other: Self) -> bool:
        if self.input_order is None or other.input_order is None:
            return self.encoding == other.encoding and self.input_order is other.input_order
        return self.encoding == other.encoding and torch.equal(self.input_order, other.input_order)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply one selection, reordering or move to each of the `row_tensors`."""
        changed = {name: change(tensor) for name, tensor in self.row_tensors().items()}
        return replace(self, **changed)  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Self:
        moved = self.map_rows(
            lambda tensor: tensor.to(device, memory_format=torch.contiguous_format, copy=True)
        )
        return moved if self.input_order is None else replace(moved, input_order=self.input_order.to(device))

    def codes(self) -> Tensor:
        """`[rows, columns]` uint8."""
        codes = unpack_plane(self.low_plane, self.encoding.low_bits)
        if self.high_plane is None:
            return codes
        return codes | unpack_plane(self.high_plane, self.encoding.high_bits) << 4

    def dense(self) -> Tensor:
        """It is float32."""
        weights = self._for_each_column(self.scales, self.group_scales) * self._levels()
        if self.offsets is not None:
            weights += self._for_each_column(self.offsets, self.group_offsets)
        return weights if self.input_order is None else weights[:, self.input_order.argsort()]

    def dense_parts(self) -> Iterator[Tensor]:
        step = max(_UNPACKED_WEIGHTS // self.columns, 1)
        for first in range(0, self.rows, step):
            yield self.map_rows(itemgetter(slice(first, first + step))).dense()

    def select(self, rows: Tensor) -> Tensor:
        return self.map_rows(lambda tensor: tensor.index_select(0, rows)).dense()

    def _levels(self) -> Tensor:
        codes = self.codes()
        if self.encoding.levels == "integer":
            return codes.float() - self.encoding.zero
        if self.encoding.levels == "e4m3":
            return codes.view(torch.float8_e4m3fn).float()
        table = torch.tensor(LEVEL_TABLES[self.encoding.levels], dtype=torch.float32, device=codes.device)
        return table[codes.int()]

    def _for_each_column(self, of_blocks: Tensor, multipliers: Tensor | None) -> Tensor:
        values = of_blocks.float()
        if multipliers is not None:
            values = values.repeat_interleave(multipliers.shape[1] // values.shape[1], dim=1) * multipliers
        return values.repeat_interleave(self.columns // values.shape[1], dim=1)


def pack_plane(codes: Tensor, bits: int) -> Tensor:
    """From `[rows, columns]` uint8 values of this many bits to `[rows, columns * bits / 8]`."""
    if bits == 8:
        return codes
    # Four bytes are shifted at once. No bit crosses into the next byte, since the values are small.
    words = codes.contiguous().view(torch.int32).view(len(codes), -1, 8 // bits, bits)
    packed = words[:, :, 0]
    for field in range(1, 8 // bits):
        packed = packed | words[:, :, field] << field * bits
    return packed.reshape(len(codes), -1).view(torch.uint8)


def unpack_plane(plane: Tensor, bits: int) -> Tensor:
    runs = plane.unflatten(1, (-1, RUN * bits // 8))
    fields = [runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)
