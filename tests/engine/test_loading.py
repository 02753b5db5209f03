import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from streamsvc import LoadError
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.loading.weights import load_weights
from streamsvc.engine.models.config import Uncovered, check_runnable, parse_config, read_config
from streamsvc.engine.startup import load_engine
from tests.engine.checkpoints import write_checkpoint

CONFIG = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"layer_types": ["linear_attention"]}, "layer_types"),
    ],
)
def test_what_the_decoder_lacks_is_named_and_left_to_transformers(tmp_path, option, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | option))
    check_runnable(tmp_path, EngineOptions())
    with pytest.raises(Uncovered, match=named):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"model_type": "novel"}, "'novel'.*--upstream"),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "a.B"}}, "--trust-remote-code"),
        ({"model_type": None}, "model_type"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization": {"bits": 4}}, "MLX.*--upstream"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
)
def test_what_neither_path_runs_is_refused_by_its_config(tmp_path, option, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | option))
    with pytest.raises(LoadError, match=named):
        check_runnable(tmp_path, EngineOptions())


def test_old_and_new_spellings_of_rope_agree():
    yarn = {"factor": 4, "original_max_position_embeddings": 2048}
    old = parse_config(CONFIG | {"rope_theta": 500, "rope_scaling": {"type": "yarn", **yarn}})
    assert old == parse_config(
        CONFIG | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **yarn}}
    )
    assert old.max_positions == 8192


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path, "llama3-tied", shard_size="1GB")
    return tmp_path


def load_with(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return load_weights(folder, read_config(folder), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update({"model.scale": torch.ones(1)}), "has the tensor model.scale"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}), r"has the shape \[1\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config(folder, change, message):
    with pytest.raises(LoadError, match=message):
        load_with(folder, change)


def test_a_stored_head_is_shared_only_if_it_equals_the_embedding(folder):
    same = load_with(folder, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert same.head is same.embedding
    other = load_with(folder, lambda t: t["lm_head.weight"].mul_(2))
    assert torch.equal(other.head, other.embedding * 2)


def test_a_damaged_or_absent_file(folder):
    (folder / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(LoadError, match="safetensors"):
        load_engine(folder, EngineOptions(), print)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(LoadError, match=r"config\.json.*vocab_size"):
        read_config(folder)


def test_a_small_cache_shortens_the_window_unless_that_was_asked_for(folder):
    reports, size = [], 100 * 2 * 2 * 2 * 12 * 4  # a hundred tokens
    assert load_engine(folder, EngineOptions(kv_cache_size=size), reports.append).runner.decoder.max_len == 96
    assert [report for report in reports if report.warning and "96 tokens" in report.text]
    with pytest.raises(LoadError, match="--kv-cache-size"):
        load_engine(folder, EngineOptions(kv_cache_size=size, max_model_len=200), print)
    with pytest.raises(LoadError, match="513, but the model has 512"):
        load_engine(folder, EngineOptions(max_model_len=513), print)
