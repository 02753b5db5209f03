"""AWQ, in its "gemm" packing. Tensors are transposed, and each int32 holds eight neighbouring outputs.

qweight  [columns, rows / 8] int32
qzeros   [groups, rows / 8] int32
scales   [groups, rows]
"""

import torch

from streamsvc.engine.loading.quantised_safetensors.grouped_codes import GroupedCodes
from streamsvc.engine.loading.quantised_safetensors.scheme import Scheme
from streamsvc.engine.loading.quantised_safetensors.stored_module import SCALE_TYPES, StoredModule
from streamsvc.engine.loading.quantised_safetensors.unpacking import unpack_rows, word_count

PARTS = ("qweight", "qzeros", "scales")

_BITS = 4
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)  # a word has its even outputs first, and then its odd ones


def read(module: StoredModule, scheme: Scheme) -> GroupedCodes:
    words = word_count(module.rows, _BITS)
    packed = module.read("qweight", [torch.int32], (module.columns, words))
    groups = module.read("scales", SCALE_TYPES).numel() // module.rows
    scales = module.read("scales", SCALE_TYPES, (groups, module.rows))
    packed_zeros = module.read("qzeros", [torch.int32], (groups, words))
    return GroupedCodes(
        codes=unpack_rows(packed.T, _BITS, _NIBBLE_OF_OUTPUT)[: module.rows],
        bits=_BITS,
        scales=scales.T,
        column_groups=module.groups_along(module.columns, groups, scheme.group_columns),
        zero_points=unpack_rows(packed_zeros.T, _BITS, _NIBBLE_OF_OUTPUT)[: module.rows],
    )
