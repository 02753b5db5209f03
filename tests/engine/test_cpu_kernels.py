import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from streamsvc.backends.interface import Job, Sampling
from streamsvc_kernels import cpu, panels, reference
from tests.engine.checkpoints import engine_over, load_runner, write_checkpoint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (2, 13, 72), (7, 64, 31), (3, 80, 30), (70, 250, 96)]
)
def test_linear(dtype, rows, outputs, inputs):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(rows, inputs), (outputs, inputs), outputs])
    expected = reference.linear(x.double(), weight.double(), bias.double()).to(dtype)
    torch.testing.assert_close(cpu.linear(x, panels.pack(weight.clone()), bias), expected)
    assert torch.equal(panels.unpacked(panels.pack(weight.clone())), weight)


@pytest.mark.parametrize("native", [False, True])
def test_both_ways_of_staging_bfloat16_work_on_any_processor(native, monkeypatch):
    monkeypatch.setattr(cpu, "staging_like", lambda x: np.empty(0, x.dtype if native else "f4"))
    test_linear(torch.bfloat16, 19, 250, 96)


def test_a_row_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    x, weight = torch.randn(11, 200).bfloat16(), torch.randn(999, 200).bfloat16()
    assert torch.equal(
        cpu.linear(x, weight, None), torch.cat([cpu.linear(row[None], weight, None) for row in x])
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1000, 19])
@pytest.mark.parametrize("heads", [2, 6, 20])
def test_attention_ignores_unwritten_slots(dtype, window, heads):
    torch.manual_seed(0)
    lengths, tables = torch.tensor([1, 16, 45]).int(), torch.randperm(9).view(3, 3).int()
    keys, values = torch.full((2, 9, 2, 16, 40), torch.nan, dtype=dtype)
    for table, length in zip(tables, lengths.tolist(), strict=True):
        at = torch.arange(length)
        for cache in (keys, values):
            cache[table[at // 16], :, at % 16] = torch.randn(length, 2, 40).to(dtype)
    packed = panels.pack(keys.clone())
    for name, rows, chunks in [("decode", 3, []), ("prefill", 36, [torch.tensor([0, 1, 6, 36]).int(), 30])]:
        q, ours, expected = torch.randn(3, rows, heads, 40).to(dtype)
        getattr(cpu, f"{name}_attention")(q, packed, values, tables, lengths, *chunks, window, ours)
        getattr(reference, f"{name}_attention")(q, keys, values, tables, lengths, *chunks, window, expected)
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


def test_a_reply_is_the_same_bit_for_bit_however_it_is_batched_chunked_or_cached(tmp_path):
    write_checkpoint(tmp_path, "mistral-sliding")
    runner, prompts = (
        load_runner(tmp_path, dtype="bfloat16", device="cpu"),
        [[*range(n, 90)] for n in range(11)],
    )

    def logprobs(engine, prompts):
        for id, prompt in enumerate(prompts):
            engine.add(id, Job(prompt, 20, sampling=Sampling(temperature=1.0), top_logprobs=3))
        found = []
        while engine.busy:
            found += [output.logprobs for id, output in engine.step().items() if id == 0]
        return found

    alone, crowded = logprobs(engine_over(runner), prompts[:1]), engine_over(runner, budget=19)
    assert logprobs(crowded, prompts) == logprobs(crowded, prompts[:1]) == alone


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an x86 processor")
def test_the_bfloat16_product_compiles_where_there_is_one(tmp_path):
    features = "+avx512f,+avx512bw,+avx512vl,+avx512bf16,+fma"
    newer = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    program = """if True:
        import numba, numpy
        from streamsvc_kernels.cpu import product, tiles
        x = numpy.empty((1, 1), "u2")
        staged = tiles.staging_like(x).reshape(0, 8)
        signature = tuple(map(numba.typeof, (0, 0, numpy.empty(0, "i8"), x, staged, x, x[0], x)))
        product.multiply.compile(signature)
        print(product.multiply.inspect_asm(signature))"""
    assert "vdpbf16ps" in subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | newer, text=True
    )
