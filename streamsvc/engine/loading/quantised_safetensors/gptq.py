"""GPTQ, with 4 or 8 bits. Tensors are transposed.

qweight  [columns * bits / 32, rows] int32, each with neighbouring columns
qzeros   [groups, rows * bits / 32] int32, each with neighbouring rows
scales   [groups, rows]
g_idx    [columns], the group of each column. With `desc_act`, they are out of order.
"""

import torch
from torch import Tensor

from streamsvc.engine.loading.quantised_safetensors.grouped_codes import GroupedCodes
from streamsvc.engine.loading.quantised_safetensors.scheme import Scheme
from streamsvc.engine.loading.quantised_safetensors.stored_module import SCALE_TYPES, StoredModule
from streamsvc.engine.loading.quantised_safetensors.unpacking import unpack_columns, unpack_rows, word_count

PARTS = ("qweight", "qzeros", "scales", "g_idx")

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}  # by bits


def read(module: StoredModule, scheme: Scheme) -> GroupedCodes:
    bits_by_shape = {(word_count(module.columns, bits), module.rows): bits for bits in (4, 8)}
    packed = module.read("qweight", [torch.int32], *bits_by_shape)
    bits = bits_by_shape[len(packed), module.rows]
    groups = module.read("scales", SCALE_TYPES).numel() // module.rows
    scales = module.read("scales", SCALE_TYPES, (groups, module.rows))
    return GroupedCodes(
        codes=unpack_columns(packed.T, bits)[:, : module.columns],
        bits=bits,
        scales=scales.T,
        column_groups=module.column_groups("g_idx", groups, scheme.group_columns),
        # Symmetric weights need no zeros, so it does no harm that some files mislabel their version.
        zero_points=None if scheme.symmetric else _read_zero_points(module, scheme, groups, bits),
    )


def _read_zero_points(module: StoredModule, scheme: Scheme, groups: int, bits: int) -> Tensor:
    words = module.read("qzeros", [torch.int32], (groups, word_count(module.rows, bits)))
    if scheme.zeros_one_too_low:
        # GPTQModel subtracted from whole words, so a zero point of 0 borrowed from the next. This carries.
        words = words + _ONE_IN_EACH_FIELD[bits]
    return unpack_rows(words.T, bits)[: module.rows]
