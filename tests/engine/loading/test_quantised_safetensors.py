"""Checkpoints that were published quantised are read without loss, and stay quantised."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from streamsvc import LoadError
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.loading.quantised_safetensors import QuantisedCheckpoint, parse_scheme
from streamsvc.engine.loading.weights import WeightReader
from streamsvc.engine.models import build_model, parse_config
from streamsvc.engine.models.config import NeedsFallback
from streamsvc.engine.startup import check_runnable
from streamsvc.engine.stored_model import open_stored_model
from streamsvc_kernels.encoding import Encoding
from streamsvc_kernels.matrix import Layout
from tests.engine.checkpoints import (
    DEVICE,
    change_config,
    change_tensors,
    engine_over,
    generate,
    greedy,
    tensor_runner,
)
from tests.engine.loading import quantised_formats as formats

SHAPE = (136, 384)  # its rows end in a short FP8 block
LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def gptq_config(**keys):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "damp_percent": 0.1} | keys


def compressed_config(format, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "sparsity_config": {},
    }


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8_BLOCKS = Encoding(8, 128, "e4m3", scale_type="float32")
MXFP4 = Encoding(4, 32, "e2m1", scale_type="bfloat16")
WITH_ZERO_POINTS = Encoding(4, 32, zero=8, offset_type="float32")

CASES = {  # a writer, its config, and the encoding that keeps it
    "awq": (
        formats.awq,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True},
        WITH_ZERO_POINTS._replace(block=64),
    ),
    "gptq": (formats.gptq, gptq_config(), WITH_ZERO_POINTS),
    "gptq-v2": (partial(formats.gptq, version=2), gptq_config(checkpoint_format="gptq_v2"), WITH_ZERO_POINTS),
    "gptq-desc-act": (partial(formats.gptq, shuffled=True), gptq_config(desc_act=True), WITH_ZERO_POINTS),
    "gptq-mislabelled": (
        partial(formats.gptq, symmetric=True, version=2),
        gptq_config(sym=True),
        Encoding(4, 32, zero=8),
    ),
    "gptq-equal-zeros": (partial(formats.gptq, symmetric=True), gptq_config(), Encoding(4, 32, zero=8)),
    "gptq-8-bits-whole-rows": (
        partial(formats.gptq, bits=8, group=-1),
        gptq_config(bits=8, group_size=-1),
        Encoding(8, 128, zero=128, offset_type="float32"),
    ),
    "gptq-overridden-short-last-group": (
        partial(formats.gptq, bits=8, group=256, shuffled=True),
        gptq_config(dynamic={"+:.*": {"bits": 8, "group_size": 256}, "-:lm_head": {}}),
        Encoding(8, 128, zero=128, offset_type="float32"),
    ),
    "packed": (
        partial(formats.pack_quantized, group=256),
        compressed_config("pack-quantized", num_bits=4, group_size=256, strategy="group"),
        Encoding(4, 128, zero=8, scale_type="bfloat16"),
    ),
    "packed-zero-points-actorder": (
        partial(formats.pack_quantized, symmetric=False, shuffled=True),
        compressed_config("pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"),
        WITH_ZERO_POINTS._replace(scale_type="bfloat16"),
    ),
    "packed-8-bits": (
        partial(formats.pack_quantized, bits=8, group=-1, symmetric=False),
        compressed_config("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
        Encoding(8, 128, zero=128, scale_type="bfloat16", offset_type="float32"),
    ),
    "int8": (formats.int_quantized, compressed_config("int-quantized"), Encoding(8, 128, zero=128)),
    "int8-zero-points": (
        partial(formats.int_quantized, symmetric=False),
        compressed_config("int-quantized", symmetric=False),
        Encoding(8, 128, zero=128, offset_type="float32"),
    ),
    "fp8-blocks": (formats.fp8, FP8 | {"weight_block_size": [128, 128]}, FP8_BLOCKS),
    "fp8-tensor": (partial(formats.fp8, block=None, scale_name="weight_scale"), FP8, FP8_BLOCKS),
    "fp8-channels": (
        partial(formats.fp8, block=(1, 384), scale_name="weight_scale"),
        compressed_config("float-quantized", type="float", strategy="channel"),
        FP8_BLOCKS,
    ),
    "mxfp8": (
        partial(formats.fp8, block=(1, 32), scale_name="weight_scale", exponents=True),
        compressed_config("mxfp8-quantized", type="float", group_size=32),
        Encoding(8, 32, "e4m3", scale_type="bfloat16"),
    ),
    "mxfp4": (
        formats.mxfp4,
        compressed_config("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32),
        MXFP4,
    ),
    "mxfp4-blocks": (partial(formats.mxfp4, as_blocks=True), {"quant_method": "mxfp4"}, MXFP4),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def named(module, tensors):
    return {f"{module}.{part}": tensor.contiguous() for part, tensor in tensors.items()}


def checkpoint_of(folder, tensors, config):
    save_file(named("proj", tensors), folder / "model.safetensors")
    return QuantisedCheckpoint(folder, parse_scheme(config))


@pytest.mark.parametrize("case", CASES)
def test_a_matrix_stays_quantised_and_loses_nothing(tmp_path, case):
    write, config, encoding = CASES[case]
    tensors, weights = write(SHAPE)
    checkpoint = checkpoint_of(tmp_path, tensors, config)
    assert checkpoint.names == {"proj.weight"}
    matrix = checkpoint.read("proj.weight", SHAPE)
    assert matrix.encoding == encoding
    assert matrix.scales.shape == (SHAPE[0], SHAPE[1] // encoding.block)
    assert all(tensor.is_contiguous() for tensor in matrix.row_tensors().values())
    assert torch.equal(matrix.dense(), weights)


@pytest.mark.parametrize("case", ["fp8-blocks", "packed-zero-points-actorder", "int8"])
def test_a_width_that_is_no_multiple_of_32_is_expanded(tmp_path, case):
    write, config, _ = CASES[case]
    tensors, weights = write((13, 75))
    assert torch.equal(checkpoint_of(tmp_path, tensors, config).read("proj.weight", (13, 75)), weights)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("awq", {"qzeros": None}, "lacks the tensor proj.qzeros"),
        ("awq", {"qweight": torch.zeros(384, 17)}, "proj.qweight has the type torch.float32"),
        ("gptq", {"qweight": torch.zeros(36, 136).int()}, r"\[36, 136\]; .* \[48, 136\] or \[96, 136\]"),
        ("gptq", {"g_idx": torch.full([384], 12)}, "proj.g_idx names a group that has no scale"),
        ("gptq", {"scales": torch.ones(5)}, r"proj.scales has the shape \[5\]"),
        ("fp8-blocks", {"weight_scale_inv": None}, "proj.weight has the type .* lacks its scales"),
        ("fp8-blocks", {"weight_scale_inv": torch.ones(2, 5)}, "5 scales for 384"),
        (
            "mxfp4",
            {"weight_scale": torch.ones(136, 24).byte()},
            r"proj.weight_scale has the shape \[136, 24\]",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, case, change, message):
    write, config, _ = CASES[case]
    tensors = {part: tensor for part, tensor in (write(SHAPE)[0] | change).items() if tensor is not None}
    with pytest.raises(LoadError, match=message):
        checkpoint_of(tmp_path, tensors, config).read("proj.weight", SHAPE)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method = bitsandbytes"),
        ("fp8", "quant_method = None"),
        (gptq_config(bits=3), r"gptq: .* 3 - at `\$.bits`"),
        (gptq_config(group_size=16), "group size, 16,"),
        (gptq_config(checkpoint_format="marlin"), "marlin"),
        (gptq_config(dynamic={"+:.*": {"bits": 2}}), "bits"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (FP8 | {"weight_block_size": [16, 16]}, "group size, 16,"),
        (compressed_config("nvfp4-pack-quantized", num_bits=4, type="float"), "nvfp4"),
        (compressed_config("pack-quantized", num_bits=2), "num_bits"),
        (compressed_config("int-quantized") | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse"),
        (compressed_config("int-quantized") | {"transform_config": {"config_groups": {}}}, "transform"),
    ],
)
def test_other_schemes_are_left_to_the_fallback_with_the_reason(config, reason):
    with pytest.raises(NeedsFallback, match=reason):
        parse_config(LLAMA | {"quantization_config": config})


def test_the_memory_check_goes_by_the_quantised_size(tmp_path):
    config = LLAMA | {"dtype": "float16", "quantization_config": gptq_config()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    index = {"weight_map": {"x": "absent.safetensors"}, "metadata": {"total_size": 10**15}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LoadError, match=r"its weights take 1000000\.0 GB"):
        check_runnable(tmp_path, EngineOptions(dtype="float32"))


def write_model(folder, case):
    """Save a model whose projections are quantised, but for `k_proj`. Return transformers' model of it."""
    write, config, _ = CASES[case]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA, initializer_range=0.2)).eval()
    model.save_pretrained(folder)

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight") and "k_proj" not in name]:
            stored, model.get_parameter(name).data = write(tuple(tensors.pop(name).shape))
            tensors |= named(name.removesuffix(".weight"), stored)
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(())

    change_tensors(folder, quantise)
    change_config(folder, quantization_config=config)
    return model


@pytest.mark.parametrize("case", ["gptq-desc-act", "fp8-blocks"])
def test_a_model_generates_what_transformers_does_with_the_same_weights(tmp_path, case):
    expected = greedy(write_model(tmp_path, case), [5, 6, 7], 8)
    source = open_stored_model(tmp_path, EngineOptions(), DEVICE)
    weights = WeightReader(source.open_checkpoint(), torch.float32, DEVICE, Layout.ROWS)
    model = build_model(source.config, weights, max_len=64)
    assert generate(engine_over(tensor_runner(model)), [[5, 6, 7]], 8) == [expected]
