"""Repacks GGUF's quantised blocks into the tensors of a `QuantisedRows`, without changing any weight.

A block holds the codes and scales of 32 or 256 neighbouring weights of a row. Here each kind of number goes
to an array of its own. Codes are moved whole machine words at a time, and are never unpacked into bytes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from streamsvc_kernels.encoding import Encoding

Blocks = NDArray[np.void]  # [blocks], with the fields of the type's layout
Fields = dict[str, NDArray[Any]]  # by field of `QuantisedRows`, each [blocks, ...]

_SIGN_BIT_16 = 0x8000


class BlockType(NamedTuple):
    encoding: Encoding
    layout: np.dtype[np.void]
    repack: Callable[[Blocks], Fields]


def _q8_0(blocks: Blocks) -> Fields:
    codes = blocks["codes"].copy().view(np.uint8).reshape(len(blocks), -1)
    codes ^= 128  # this adds 128 to a signed byte
    return {"scales": blocks["scale"], "low_plane": codes}


def _nibbles(blocks: Blocks) -> Fields:
    """The blocks of 32 weights already keep their nibbles in the order of a plane."""
    fields = {"scales": blocks["scale"], "low_plane": blocks["nibbles"]}
    names = blocks.dtype.names or ()
    if "offset" in names:
        fields["offsets"] = blocks["offset"]
    if "fifth_bits" in names:
        halves = _spread_bits().take(blocks["fifth_bits"])
        fields["high_plane"] = halves[:, 0] | halves[:, 1] << 4
    return fields


@cache
def _spread_bits() -> NDArray[np.uint32]:
    """For each 16-bit value, a word in which its bit `i` has moved to bit `i // 4` of byte `i % 4`."""
    values = np.arange(2**16, dtype=np.uint32)
    spread = np.zeros_like(values)
    for bit in range(16):
        spread |= (values >> bit & 1) << (8 * (bit % 4) + bit // 4)
    return spread


def _mxfp4(blocks: Blocks) -> Fields:
    """The scale is 2 ** (exponent - 128). In bfloat16, the two smallest are subnormal."""
    exponents = blocks["exponent"].astype(np.uint16)
    scales = np.where(exponents < 2, 0x20 << exponents, (exponents - 1) << 7)
    return {"scales": scales, "low_plane": blocks["nibbles"]}


def _q4_k(blocks: Blocks) -> Fields:
    # Twelve bytes hold a 6-bit scale and offset for each of eight groups.
    scales, offsets, later_nibbles = _blocks_last(blocks["multipliers"], np.uint32)
    later_scales = later_nibbles & 0x0F0F0F0F | (scales & 0xC0C0C0C0) >> 2
    later_offsets = later_nibbles >> 4 & 0x0F0F0F0F | (offsets & 0xC0C0C0C0) >> 2
    return {
        "scales": blocks["scale"],
        "offsets": blocks["minimum"] ^ _SIGN_BIT_16,  # GGUF subtracts it
        "low_plane": _separate_runs(blocks["nibbles"]),
        "group_scales": np.stack([scales & 0x3F3F3F3F, later_scales], axis=1),
        "group_offsets": np.stack([offsets & 0x3F3F3F3F, later_offsets], axis=1),
    }


def _q5_k(blocks: Blocks) -> Fields:
    # Byte `i` of the fifth bits has a bit for column `i` of each group.
    runs = _transpose_bit_fields(_blocks_last(blocks["fifth_bits"], np.uint32))  # [group]
    return _q4_k(blocks) | {"high_plane": _blocks_first(runs)}


def _q6_k(blocks: Blocks) -> Fields:
    # Each half of a block has four runs. Runs 0 and 2 share their bytes of nibbles, as do 1 and 3.
    low_runs = _separate_runs(blocks["nibbles"]).take([0, 2, 1, 3, 4, 6, 5, 7], axis=1)

    # All four runs share their bytes of high bits.
    high_words = _blocks_last(blocks["high_bits"], np.uint64).reshape(2, 4, -1)  # [half, quarter of a run]
    high_runs = _transpose_bit_fields(high_words.swapaxes(0, 1))  # [run, half]
    return {
        "scales": blocks["scale"],
        "low_plane": low_runs,
        "high_plane": _blocks_first(high_runs.swapaxes(0, 1)),
        "group_scales": blocks["multipliers"],
    }


def _iq4_xs(blocks: Blocks) -> Fields:
    groups = np.arange(8, dtype=np.uint32)[:, None]
    low_bits = blocks["multiplier_nibbles"] >> 4 * groups & 15
    high_bits = blocks["multiplier_high_bits"] >> 2 * groups & 3
    multipliers = (low_bits | high_bits << 4).astype(np.int8) - 32  # [group, block]
    return _nibbles(blocks) | {"group_scales": _blocks_first(multipliers)}


def _separate_runs(nibbles: NDArray[np.uint8]) -> NDArray[np.void]:
    """Each 32 bytes hold one run in their low nibbles, and another in their high ones.

    Swapping the high nibbles of the first 16 bytes with the low ones of the next 16 leaves each run in the
    order of a plane. The result is `[blocks, runs]`, with a run's 16 bytes as one item.
    """
    runs = nibbles.view("V128").copy().view("V16")
    words = runs.view(np.uint64).reshape(-1, 2, 2)  # [pair of runs, half, word]
    for word in range(2):
        first, second = words[:, 0, word], words[:, 1, word]
        difference = first >> 4
        difference ^= second
        difference &= 0x0F0F0F0F0F0F0F0F
        second ^= difference
        difference <<= 4
        first ^= difference
    return runs


def _transpose_bit_fields(words: NDArray[Any]) -> NDArray[Any]:
    """Cut each byte into `len(words)` fields. Field `j` of `words[i]` becomes field `i` of `result[j]`."""
    bits = 8 // len(words)
    lowest_fields = np.full(words.itemsize, 2**bits - 1, np.uint8).view(words.dtype)[0]
    shifts = np.arange(0, 8, bits, dtype=words.dtype)
    shift_of_result = shifts.reshape(-1, *[1] * (words.ndim - 1))
    result = np.zeros(words.shape, words.dtype)
    for source, shift in zip(words, shifts, strict=True):
        fields = source >> shift_of_result
        fields &= lowest_fields
        fields <<= shift
        result |= fields
    return result


def _blocks_last(field: NDArray[np.uint8], word_type: type[np.unsignedinteger[Any]]) -> NDArray[Any]:
    """From `[blocks, bytes]` to `[words, blocks]`. NumPy is only fast along a long last axis."""
    return np.ascontiguousarray(field.view(word_type).T)


def _blocks_first(words: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(words.reshape(-1, words.shape[-1]).T)


def _layout(**fields: str) -> np.dtype[np.void]:
    """A block's fields, in order. A float16 is listed as `u2`, since only its bits are copied."""
    return np.dtype(list(fields.items()))


BLOCK_TYPES: dict[int, BlockType] = {
    TensorType.Q8_0: BlockType(Encoding(bits=8, block=32, zero=128), _layout(scale="u2", codes="V32"), _q8_0),
    TensorType.Q4_0: BlockType(
        Encoding(bits=4, block=32, zero=8), _layout(scale="u2", nibbles="16u1"), _nibbles
    ),
    TensorType.Q4_1: BlockType(
        Encoding(bits=4, block=32, offset_type="float16"),
        _layout(scale="u2", offset="u2", nibbles="16u1"),
        _nibbles,
    ),
    TensorType.Q5_0: BlockType(
        Encoding(bits=5, block=32, zero=16), _layout(scale="u2", fifth_bits="2u2", nibbles="16u1"), _nibbles
    ),
    TensorType.Q5_1: BlockType(
        Encoding(bits=5, block=32, offset_type="float16"),
        _layout(scale="u2", offset="u2", fifth_bits="2u2", nibbles="16u1"),
        _nibbles,
    ),
    TensorType.Q4_K: BlockType(
        Encoding(bits=4, block=256, offset_type="float16", group=32),
        _layout(scale="u2", minimum="u2", multipliers="12u1", nibbles="128u1"),
        _q4_k,
    ),
    TensorType.Q5_K: BlockType(
        Encoding(bits=5, block=256, offset_type="float16", group=32),
        _layout(scale="u2", minimum="u2", multipliers="12u1", fifth_bits="32u1", nibbles="128u1"),
        _q5_k,
    ),
    TensorType.Q6_K: BlockType(
        Encoding(bits=6, block=256, zero=32, group=16),
        _layout(nibbles="128u1", high_bits="64u1", multipliers="16i1", scale="u2"),
        _q6_k,
    ),
    TensorType.IQ4_NL: BlockType(
        Encoding(bits=4, block=32, levels="iq4_nl"), _layout(scale="u2", nibbles="16u1"), _nibbles
    ),
    TensorType.IQ4_XS: BlockType(
        Encoding(bits=4, block=256, levels="iq4_nl", group=32),
        _layout(scale="u2", multiplier_high_bits="u2", multiplier_nibbles="u4", nibbles="128u1"),
        _iq4_xs,
    ),
    TensorType.MXFP4: BlockType(
        Encoding(bits=4, block=32, levels="e2m1", scale_type="bfloat16"),
        _layout(exponent="u1", nibbles="16u1"),
        _mxfp4,
    ),
}
