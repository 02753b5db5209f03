"""Every kernel compiles for A100 and H100, as the wrappers launch it for real models. No card is needed."""

import importlib
import inspect
import pkgutil
import re
import subprocess
from typing import NamedTuple

import pytest
import torch
from torch._subclasses import FakeTensorMode

triton = pytest.importorskip("triton")

from loadtest.benchmarks.shapes import random_quantised  # noqa: E402
from streamsvc_kernels import constants, gpu, ops  # noqa: E402
from tests.kernels.gpu.encodings import ENCODINGS  # noqa: E402
from tests.kernels.gpu.launches import SHARED_MEMORY, recorded_launches  # noqa: E402


class ModelSizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    qk_norm: bool


MODELS = {
    "Qwen3-0.6B": ModelSizes(1024, 3072, 16, 8, 128, 151936, True),
    "Qwen3-8B": ModelSizes(4096, 12288, 32, 8, 128, 151936, True),
    "SmolLM3-3B": ModelSizes(2048, 11008, 16, 4, 128, 128256, False),
    "SmolLM2-135M": ModelSizes(576, 1536, 9, 3, 64, 49152, False),
}
WIDE_HEADS = ModelSizes(2048, 8192, 8, 1, 256, 262144, False)


def record_step(model, dtype=torch.bfloat16, *, batch=4, pages=2560, window=40960, offset=0):
    """The launches of every operation, on fake tensors: a sync or a value-dependent shape raises."""

    def floats(*shape):
        return torch.empty(shape, dtype=dtype)

    def indices(*shape):
        return torch.empty(offset + torch.Size(shape).numel(), dtype=torch.int32)[offset:].view(shape)

    with FakeTensorMode(), recorded_launches() as launches:
        size = model.head_size
        vocab_size = model.vocab_size
        keys, values = floats(2, 100, model.kv_heads, constants.PAGE_SIZE, size)
        x = floats(batch, model.hidden)
        qkv = floats(batch, (model.heads + 2 * model.kv_heads) * size)
        qk_norm = floats(2, size) if model.qk_norm else None
        tables = indices(batch, pages)
        per_row = indices(batch)
        cache = ops.KVCache(keys, values, window)
        state = ops.SamplingState(
            torch.empty(9, constants.SETTINGS),
            torch.empty(9, dtype=torch.int64),
            torch.empty(9, vocab_size, dtype=torch.int32),
            torch.empty(9, vocab_size),
        )
        gpu.add_rms_norm(x, x, floats(model.hidden), 1e-6)
        gpu.add_rms_norm(None, x, floats(model.hidden), 1e-6)
        gpu.rope_and_store(qkv, qk_norm, 1e-6, None, per_row, per_row, cache)
        q = gpu.rope_and_store(qkv, qk_norm, 1e-6, torch.empty(window, size), per_row, per_row, cache)
        for decodes in (batch, 0):
            gpu.attention(q, cache, ops.Sequences(tables, per_row, indices(batch + 1), decodes, batch))
        gpu.silu_mul(floats(batch, 2 * model.inner))
        gpu.mask_logits(floats(batch, vocab_size), torch.empty(batch, vocab_size // 32, dtype=torch.int32))
        gpu.sample(floats(batch, vocab_size), per_row, per_row, state)
    return launches


def record_quantised(name, tokens, rows=4096, columns=4096):
    """The launches of `linear`, on fake tensors."""
    with FakeTensorMode(), recorded_launches() as launches:
        matrix = random_quantised(ENCODINGS[name], rows, columns, torch.device("cpu"))
        gpu.linear(torch.empty(tokens, columns, dtype=torch.bfloat16), matrix, None)
    return launches


def attention_only(launches):
    return [launch for launch in launches if "attention" in launch.kernel.__name__]


def spilled_bytes(compiled, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def test_the_package_has_every_operation_with_its_signature():
    operations = {name: method for name, method in vars(ops.Ops).items() if not name.startswith("_")}
    assert sorted(operations) == gpu.__all__
    for name, method in operations.items():
        _, *parameters = inspect.signature(method).parameters
        assert list(inspect.signature(getattr(gpu, name)).parameters) == parameters


def test_no_kernel_is_missed():
    modules = [
        importlib.import_module(f"{gpu.__name__}.{m.name}") for m in pkgutil.iter_modules(gpu.__path__)
    ]
    jitted = [f for module in modules for f in vars(module).values() if isinstance(f, triton.JITFunction)]
    called = {name for f in jitted for name in f.fn.__code__.co_names}
    entries = {f.__name__ for f in jitted} - called
    launches = record_step(MODELS["Qwen3-0.6B"]) + record_quantised("FP8", 1) + record_quantised("FP8", 500)
    assert {launch.kernel.__name__ for launch in launches} == entries


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("model", MODELS)
def test_bf16_kernels_fit_shared_memory_and_registers(model, capability, tmp_path):
    for launch in record_step(MODELS[model]):
        compiled = launch.compile(capability)
        assert compiled.metadata.shared <= SHARED_MEMORY[capability], compiled.name
        assert spilled_bytes(compiled, tmp_path) <= 64, compiled.name  # ptxas spills a few to gain occupancy


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_bf16_attention_overlaps_its_reads_with_tensor_core_work(capability):
    for launch in attention_only(record_step(MODELS["Qwen3-8B"])):
        asm = launch.compile(capability).asm
        assert re.search(r"memdesc<[23]x64x128xbf16", asm["ttgir"]), "the keys have a single buffer"
        assert "cp.async.cg" in asm["ptx"]
        assert "mma" in asm["ptx"]


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("model", ["Qwen3-8B", "SmolLM2-135M"])
def test_fp32_attention_fits_shared_memory_without_tf32(model, capability):
    """One model of each head size is enough, since models that share it launch blocks of the same shapes."""
    for launch in attention_only(record_step(MODELS[model], torch.float32)):
        compiled = launch.compile(capability)
        assert compiled.metadata.shared <= SHARED_MEMORY[capability], compiled.name
        assert ".tf32" not in compiled.asm["ptx"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("model", [MODELS["Qwen3-8B"], WIDE_HEADS], ids=["128", "256"])
def test_attention_fits_the_smaller_cards_of_the_a100s_family(model, dtype):
    """sm_86 and sm_89 (A10, L4, RTX 4090) lay out shared memory as sm_80 does, but have 99 KiB."""
    for launch in attention_only(record_step(model, dtype)):
        assert launch.compile(80).metadata.shared <= 99 * 1024


@pytest.mark.parametrize(
    "change",
    [{"batch": 1}, {"batch": 37}, {"batch": 512}, {"pages": 1}, {"window": 1}, {"offset": 1}],
    ids=str,
)
def test_one_warm_up_compiles_all_that_later_steps_use(change):
    warm = {launch.compile(90).hash for launch in record_step(MODELS["SmolLM2-135M"])}
    assert {launch.compile(90).hash for launch in record_step(MODELS["SmolLM2-135M"], **change)} <= warm


@pytest.mark.parametrize(
    ("name", "tokens", "capability"),
    [
        ("Q4_K", 1, 90),
        ("Q4_K", 100, 90),
        ("Q4_K", 500, 90),
        ("Q6_K", 1, 90),
        ("Q6_K", 100, 80),
        ("Q8_0", 100, 90),
        ("GPTQ", 1, 80),
        ("FP8", 1, 80),
        ("FP8", 500, 80),
        ("MXFP4", 1, 90),
    ],
)
def test_quantised_kernels_fit_the_smaller_cards_and_do_not_spill(name, tokens, capability, tmp_path):
    for launch in record_quantised(name, tokens):
        compiled = launch.compile(capability)
        assert compiled.metadata.shared <= 99 * 1024, compiled.name
        assert spilled_bytes(compiled, tmp_path) <= 64, compiled.name


def test_quantised_embedding_compiles_once_for_any_tokens():
    with FakeTensorMode(), recorded_launches() as launches:
        table = random_quantised(ENCODINGS["IQ4_XS"], 151936, 1024, torch.device("cpu"))
        tokens = torch.empty(64, dtype=torch.int32)
        gpu.embed(tokens, table, torch.bfloat16)
        gpu.embed(tokens[1:2], table, torch.bfloat16)
    assert len({launch.compile(90).hash for launch in launches}) == 1


@pytest.mark.parametrize(("name", "capability"), [("Q4_K", 90), ("GPTQ", 80), ("FP8", 80)])
def test_decoding_prefetches_quantised_weights_and_unpacks_them_in_registers(name, capability):
    ptx = record_quantised(name, tokens=1)[0].compile(capability).asm["ptx"]
    loop = ptx[ptx.index("Loop Header") : ptx.rindex("cp.async.commit_group")]
    assert "cp.async.cg" in loop
    assert "mma" in loop
    # Only scales may pass through shared memory. Weights would need wide stores, or many.
    assert not re.search(r"stmatrix|st\.shared\S*\.v4", loop)
    assert loop.count("st.shared") <= 8


def test_quantised_kernels_are_compiled_for_three_sizes_of_batch_and_any_matrix():
    def compiled(token_counts, **shape):
        launches = [launch for tokens in token_counts for launch in record_quantised("Q4_K", tokens, **shape)]
        return {launch.compile(90).hash for launch in launches}

    warm = compiled([1, 100, 500])
    assert compiled([2, 16, 17, 64, 192, 193, 4096]) == warm
    assert compiled([1, 100, 500], rows=151937, columns=11008) <= warm
