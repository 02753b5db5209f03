"""A quantised matrix in the CPU's layout, which `block_layout.py` describes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from streamsvc_kernels.constants import BAND_PANELS, BAND_ROWS, PANEL_ROWS
from streamsvc_kernels.cpu.block_layout import BlockLayout
from streamsvc_kernels.encoding import RUN, Encoding
from streamsvc_kernels.matrix import Matrix
from streamsvc_kernels.quantised import QuantisedRows


@dataclass(frozen=True, eq=False)
class QuantisedPanels(Matrix):
    encoding: Encoding
    panels: Tensor  # [panels, bytes of a panel] uint8. Zeros pad the matrix to whole bands.
    shape: tuple[int, int]
    input_order: Tensor | None  # as in `QuantisedRows`

    @staticmethod
    def panels_shape(source: QuantisedRows) -> tuple[int, int]:
        blocks = source.columns // source.encoding.block
        return -(-source.rows // BAND_ROWS) * BAND_PANELS, blocks * BlockLayout.of(
            source.encoding
        ).block_bytes

    @classmethod
    def pack(cls, source: QuantisedRows, panels: Tensor | None = None) -> "QuantisedPanels":
        """`panels`, if given, is the memory to use."""
        if panels is None:
            panels = torch.empty(cls.panels_shape(source), dtype=torch.uint8)
        whole_panels = source.rows // PANEL_ROWS
        whole_rows = whole_panels * PANEL_ROWS
        missing_rows = len(panels) * PANEL_ROWS - source.rows
        _fill(panels[:whole_panels], source.map_rows(lambda tensor: tensor[:whole_rows]))
        _fill(
            panels[whole_panels:],
            source.map_rows(lambda tensor: F.pad(tensor[whole_rows:], (0, 0, 0, missing_rows))),
        )
        return cls(source.encoding, panels, (source.rows, source.columns), source.input_order)

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        return self.shape[1]

    def dense(self) -> Tensor:
        tensors = {}
        for name, field in _fields(self.panels, self.encoding).items():
            tensor = field.contiguous().view(len(self.panels) * PANEL_ROWS, -1)[: self.rows]
            tensors[name] = tensor.view(torch.uint8) if name.endswith("plane") else tensor
        return QuantisedRows(self.encoding, **tensors, input_order=self.input_order).dense()


def _fill(panels: Tensor, source: QuantisedRows) -> None:
    if not len(panels):
        return
    fields = _fields(panels, source.encoding)
    for name, tensor in source.row_tensors().items():
        field = fields[name]
        field.copy_(tensor.contiguous().view(field.dtype).view(field.shape))


def _fields(panels: Tensor, encoding: Encoding) -> dict[str, Tensor]:
    """Views of the panels, named as in `QuantisedRows`. Each is `[panels, 16 rows, ...]`, in column order."""
    layout = BlockLayout.of(encoding)
    blocks = panels.unflatten(1, (-1, layout.block_bytes))
    runs = blocks[..., layout.first_run :].unflatten(2, (encoding.block // RUN, layout.run_bytes))

    def view(stored: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.unflatten(stored.view(dtype), -1, (-1, PANEL_ROWS)).movedim(-1, 1)

    fields = {
        "scales": view(blocks[..., : layout.offsets], getattr(torch, encoding.scale_type)),
        "low_plane": view(runs[..., layout.low_plane : layout.high_plane], torch.int32),
    }
    if encoding.high_bits:
        fields["high_plane"] = view(runs[..., layout.high_plane :], torch.int32)
    if encoding.offset_type:
        offset_type = getattr(torch, encoding.offset_type)
        fields["offsets"] = view(blocks[..., layout.offsets : layout.first_run], offset_type)
    if encoding.group:
        fields["group_scales"] = view(runs[..., : layout.group_offsets], torch.int8)
    if encoding.group and encoding.offset_type:
        fields["group_offsets"] = view(runs[..., layout.group_offsets : layout.low_plane], torch.int8)
    return fields
