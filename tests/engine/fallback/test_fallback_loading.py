"""Which checkpoints the fallback path takes: damaged ones, quantised ones, and those with their own code."""

import asyncio
import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.utils import is_accelerate_available

from streamsvc import LoadError
from streamsvc.backends.interface import Job
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.backends.local.process import start_engine
from streamsvc.engine.startup import load_engine
from streamsvc.protocol.constraint import TokenTable
from tests.engine.checkpoints import VOCAB, engine_over, greedy, load_runner, run, write_checkpoint
from tests.engine.fallback.checkpoints import write_fallback
from tests.engine.fallback.test_fallback import COUNT, PROMPTS


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load(folder, **options):
    """An engine with short chunks, and what start-up said."""
    reports = []
    runner = load_engine(folder, EngineOptions(**options), reports.append).runner
    return engine_over(runner, budget=17), "\n".join(report.text for report in reports)


async def test_through_the_engine_process(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model, queues = write_fallback(tmp_path, "qwen3_5"), [asyncio.Queue() for _ in PROMPTS]
    async with start_engine(tmp_path, EngineOptions()) as engine:
        await engine.ready(TokenTable([bytes([n]) for n in range(VOCAB)], [0], [0]))
        assert (engine.max_model_len, engine.vocab_size) == (512, VOCAB)
        for prompt, queue in zip(PROMPTS, queues, strict=True):
            engine.submit(Job(prompt, COUNT), queue.put_nowait)
        for prompt, queue in zip(PROMPTS, queues, strict=True):
            tokens = []
            while len(tokens) < COUNT:
                tokens += (await queue.get()).token_ids
            assert tokens == greedy(model, prompt, COUNT)
    assert "fallback path" in caplog.text


def test_start_up_names_the_path_and_the_reason(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    assert "fast path" in load(tmp_path)[1]
    change_config(tmp_path, hidden_act="gelu")
    said = load(tmp_path)[1]
    assert "fallback path" in said and "hidden_act = gelu" in said


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}), r"has the shape \[1\]"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "not numbers"),
    ],
)
def test_weights_that_do_not_fit_the_config(tmp_path, change, message):
    write_fallback(tmp_path, "qwen3_moe")
    change_tensors(tmp_path, change)
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "vit"}, "not a causal"),
        ({"model_type": "qwen3_moe", "hidden_size": "x"}, "hidden_size"),
    ],
)
def test_a_config_that_only_transformers_can_judge(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=message):
        load(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    torch.save(write_fallback(tmp_path, "llama").state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(LoadError, match="safetensors"):
        load(tmp_path)


def test_a_config_does_not_choose_the_kernels(tmp_path):
    write_fallback(tmp_path, "llama")
    change_config(tmp_path, attn_implementation="flash_attention_2")
    assert load_runner(tmp_path).model._module.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(("method", "reason"), [("awq", "gptqmodel"), ("novel", "doesn't know the method")])
def test_a_quantisation_that_cannot_run_points_to_upstream(tmp_path, method, reason):
    write_checkpoint(tmp_path, "qwen3")
    change_config(tmp_path, quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(LoadError, match=f"quantised with {method}.*{reason}.*--upstream"):
        load(tmp_path)


def test_mxfp4_is_dequantised(tmp_path):
    model = write_fallback(tmp_path, "gpt_oss")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            powers = torch.randint(-5, -2, codes.shape[:-1])
            tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
            tensors[f"{name}_scales"] = (powers + 127).to(torch.uint8)
            model.get_parameter(name).data = (
                (values[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
            )

    change_tensors(tmp_path, quantise)
    change_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    engine, said = load(tmp_path)
    assert "mxfp4 weights are dequantised" in said
    assert run(engine, PROMPTS[:2], COUNT)[0] == [greedy(model, prompt, COUNT) for prompt in PROMPTS[:2]]


def test_fp8_is_dequantised_where_transformers_has_accelerate(tmp_path):
    model = write_fallback(tmp_path, "llama", hidden_act="silu")

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in tensors[name].shape], 1 / 64)
            model.get_parameter(name).data = tensors[name].float() / 64

    change_tensors(tmp_path, quantise)
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    if is_accelerate_available():
        assert run(load(tmp_path)[0], PROMPTS[:1], COUNT)[0] == [greedy(model, PROMPTS[0], COUNT)]
    else:
        with pytest.raises(LoadError, match=r"quantised with fp8.*accelerate.*--upstream"):
            load(tmp_path)


OWN_CODE = """
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

Path({marker!r}).touch()


class SumConfig(PreTrainedConfig):
    model_type = "sum"


class Sum(PreTrainedModel):
    config_class = SumConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, cache=None, **_):
        habit, before = self.config.habit, 0 if cache is None else cache
        if habit == "forgets" and input_ids.shape[1] > 1:
            before = 0
        if habit == "hoards" and cache is not None:
            before = self.total
        self.total = before + input_ids.sum(1, keepdim=True)
        logits = self.table(self.total % self.config.vocab_size)
        return dict(logits=logits) if habit == "keeps nothing" else dict(logits=logits, cache=self.total)
"""


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A model whose next token is the sum of all so far, with a habit in how it treats its cache."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "summing.py").write_text(OWN_CODE.format(marker=str(folder / "ran")))
    classes = {"AutoConfig": "summing.SumConfig", "AutoModelForCausalLM": "summing.Sum"}
    config = {"model_type": "sum", "vocab_size": VOCAB, "auto_map": classes, "habit": "sound"}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"table.weight": torch.eye(VOCAB)}, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("model_type", ["sum", "vit"])  # transformers knows the second, but not as causal
def test_own_code_does_not_run_without_the_flag(own_code, model_type):
    change_config(own_code, model_type=model_type)
    with pytest.raises(LoadError, match="--trust-remote-code"):
        load(own_code)
    assert not (own_code / "ran").exists()


@pytest.mark.parametrize(
    ("habit", "message"), [("sound", "its own code"), ("forgets", "in chunks"), ("keeps nothing", "no cache")]
)
def test_own_code_runs_with_the_flag_whatever_its_cache_can_do(own_code, habit, message):
    change_config(own_code, habit=habit)
    engine, said = load(own_code, trust_remote_code=True)
    assert message in said and (own_code / "ran").exists()
    assert run(engine, PROMPTS, 4)[0] == [
        [sum(prompt) * 2**n % VOCAB for n in range(4)] for prompt in PROMPTS
    ]


def test_a_model_that_would_mix_requests_is_refused(own_code):
    change_config(own_code, habit="hoards")
    with pytest.raises(LoadError, match=r"outside of its cache.*--upstream"):
        load(own_code, trust_remote_code=True)
