"""The layout in which the CPU keeps a matrix `[out, in]`. Its shape and size don't change.

Each 16 rows are a *panel*, which is stored a column at a time: one vector load then has a weight for
each of 16 outputs, and their sums need no adding across lanes. bfloat16 goes two columns at a time,
since the pair shares a 32-bit lane. Rows that fill no panel stay as they are.
"""

import torch
from torch import Tensor

PANEL = 16
_PANELS_AT_ONCE = 64  # bounds the copy that packing needs


def packed_rows(rows: int, columns: int) -> int:
    return 0 if columns % 2 else rows - rows % PANEL


def _as_rows(matrix: Tensor) -> Tensor:
    """A view of the panels of a packed matrix, as `[panels, PANEL, in / lane, lane]`."""
    lane, columns = 2 if matrix.dtype == torch.bfloat16 else 1, matrix.shape[1]
    return matrix[: packed_rows(*matrix.shape)].view(-1, columns // lane, PANEL, lane).transpose(1, 2)


def pack(matrices: Tensor) -> Tensor:
    """In place, over any leading dimensions."""
    for matrix in matrices.view(-1, *matrices.shape[-2:]):
        for part in matrix[: packed_rows(*matrix.shape)].split(PANEL * _PANELS_AT_ONCE):
            if len(part):
                (panels := _as_rows(part)).copy_(part.clone().view(panels.shape))
    return matrices


def unpacked(matrices: Tensor) -> Tensor:
    plain = [rows(matrix, torch.arange(len(matrix))) for matrix in matrices.view(-1, *matrices.shape[-2:])]
    return torch.stack(plain).view(matrices.shape)


def rows(matrix: Tensor, indexes: Tensor) -> Tensor:
    """`index_select` for a packed matrix."""
    found, inside = matrix[indexes], indexes < packed_rows(*matrix.shape)
    if inside.any():
        found[inside] = _as_rows(matrix)[indexes[inside] // PANEL, indexes[inside] % PANEL].flatten(1)
    return found
