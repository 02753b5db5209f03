import os
import platform
import subprocess
import sys

import pytest
import torch

from streamsvc_kernels import cpu, reference

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (2, 13, 72), (7, 64, 31), (70, 10, 96)])
def test_linear(dtype, rows, outputs, inputs):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, inputs), (outputs, inputs), outputs])
    expected = reference.linear(x.double(), weight.double(), bias.double()).to(dtype)
    torch.testing.assert_close(cpu.linear(x, weight, bias), expected)


def test_a_row_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    x, weight = torch.randn(11, 200).bfloat16(), torch.randn(999, 200).bfloat16()
    assert torch.equal(
        cpu.linear(x, weight, None), torch.cat([cpu.linear(row[None], weight, None) for row in x])
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1000, 19])
def test_decode_attention_ignores_unwritten_slots(dtype, window):
    torch.manual_seed(0)
    lengths, tables = torch.tensor([1, 16, 45]).int(), torch.randperm(9).view(3, 3).int()
    keys, values = torch.full((2, 9, 2, 16, 40), torch.nan, dtype=dtype)
    for table, length in zip(tables, lengths.tolist(), strict=True):
        at = torch.arange(length)
        for cache in (keys, values):
            cache[table[at // 16], :, at % 16] = torch.randn(length, 2, 40).to(dtype)
    q, ours, expected = torch.randn(3, 3, 6, 40).to(dtype)
    cpu.decode_attention(q, keys, values, tables, lengths, window, ours)
    reference.decode_attention(q, keys, values, tables, lengths, window, expected)
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ops", [cpu, reference])
def test_a_mask_keeps_the_tokens_whose_bits_are_set(ops, dtype):
    logits = torch.ones(2, 40, dtype=dtype)
    ops.mask_logits(logits, torch.tensor([[5 - 2**31, 2], [-1, -1]], dtype=torch.int32))
    assert [row.isfinite().nonzero().flatten().tolist() for row in logits] == [[0, 2, 31, 33], [*range(40)]]


def test_activation_over_the_whole_range():
    gate_up = torch.stack([torch.linspace(-200, 200, 40_001), torch.ones(40_001)]).view(1, -1)
    torch.testing.assert_close(cpu.silu_mul(gate_up), reference.silu_mul(gate_up), rtol=1e-6, atol=1e-30)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an older x86 processor")
def test_without_avx512(tmp_path):
    older = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    older |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", __file__, "-k", "dtype0 and not avx512"]
    result = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
