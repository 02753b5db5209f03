"""Writers of the quantised safetensors formats, a code at a time, from each format's description.

Each takes a matrix's shape, and returns a module's random tensors and the weights that they stand for.
"""

import numpy as np
import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack_words(codes, bits, order=None):
    """Pack along the last axis. Field `i` of a word takes the `order[i]`th of its codes."""
    per_word = 32 // bits
    codes = np.pad(codes.numpy(), [(0, 0), (0, -codes.shape[1] % per_word)]).astype(np.uint32)
    words = np.zeros((len(codes), codes.shape[1] // per_word), np.uint32)
    for field, place in enumerate(order or range(per_word)):
        words |= codes[:, place::per_word] << np.uint32(bits * field)
    return torch.from_numpy(words.view(np.int32))


def random_scales(shape, largest_level, dtype):
    return ((torch.rand(shape) + 0.5) * 0.3 / largest_level).to(dtype)


def random_integers(shape, bits, group, *, symmetric, shuffled=False, dtype=torch.float16):
    """Codes, scales, zero points, each column's group, and the weights."""
    rows, columns = shape
    groups = torch.arange(columns) // (columns if group == -1 else group)
    if shuffled:
        groups = groups[torch.randperm(columns)]
    codes = torch.randint(2**bits, shape)
    scales = random_scales((rows, int(groups.max()) + 1), 2 ** (bits - 1), dtype)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scales.shape)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(shape, group=64):
    codes, scales, zeros, _, weights = random_integers(shape, 4, group, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": pack_words(codes.T, 4, order), "qzeros": pack_words(zeros.T, 4, order)}
    return tensors | {"scales": scales.T}, weights


def gptq(shape, bits=4, group=32, symmetric=False, shuffled=False, version=1):
    codes, scales, zeros, groups, weights = random_integers(
        shape, bits, group, symmetric=symmetric, shuffled=shuffled
    )
    packed_zeros = pack_words(zeros.T, bits)
    if version == 1:
        packed_zeros -= pack_words(torch.ones_like(zeros.T), bits)
    tensors = {"qweight": pack_words(codes, bits).T, "qzeros": packed_zeros, "scales": scales.T}
    return tensors | {"g_idx": groups.int(), "bias": torch.zeros(shape[0], dtype=torch.float16)}, weights


def pack_quantized(shape, bits=4, group=32, symmetric=True, shuffled=False):
    codes, scales, zeros, groups, weights = random_integers(
        shape, bits, group, symmetric=symmetric, shuffled=shuffled, dtype=torch.bfloat16
    )
    tensors = {
        "weight_packed": pack_words(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(shape),
        "weight_g_idx": groups.int() if shuffled else torch.full([shape[1]], -1, dtype=torch.int32),
    }
    if not symmetric:
        tensors["weight_zero_point"] = pack_words(zeros.T, bits).T
    return tensors, weights


def int_quantized(shape, symmetric=True):
    codes, scales, zeros, _, weights = random_integers(shape, 8, -1, symmetric=symmetric)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_zero_point": (zeros - 128).to(torch.int8)}
    return tensors | {"weight_scale": scales, "input_scale": torch.ones(1)}, weights


def fp8(shape, block=(128, 128), scale_name="weight_scale_inv", exponents=False):
    """A `block` of None has one scale for the whole matrix."""
    values = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    height, width = block or shape
    scales = random_scales((-(-shape[0] // height), -(-shape[1] // width)), 200, torch.float32)
    stored = scales if block else scales.view(())
    if exponents:
        stored = torch.randint(116, 120, scales.shape, dtype=torch.uint8)
        scales = 2.0 ** (stored - 127.0)
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]
    return {"weight": values, scale_name: stored, "input_scale": torch.ones(())}, values.float() * spread


def mxfp4(shape, as_blocks=False):
    codes = torch.randint(16, shape)
    exponents = torch.randint(121, 125, (shape[0], shape[1] // 32))
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    weights = E2M1[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    if as_blocks:
        return {"weight_blocks": packed.view(shape[0], -1, 16), "weight_scales": exponents.byte()}, weights
    return {"weight_packed": packed, "weight_scale": exponents.byte()}, weights
