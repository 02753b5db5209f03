"""Tiny random checkpoints, written by transformers, and engines over them."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from streamsvc.backends.interface import Job, Sampling
from streamsvc.backends.local.messages import EngineOptions
from streamsvc.engine.core import Engine
from streamsvc.engine.loading.cache_size import Capacity
from streamsvc.engine.loading.checkpoint import SafetensorsCheckpoint
from streamsvc.engine.loading.config_file import read_config_file
from streamsvc.engine.loading.weights import WeightReader
from streamsvc.engine.models import build_model, parse_config
from streamsvc.engine.running.tensor_runner import TensorRunner
from streamsvc.engine.startup import load_engine
from streamsvc_kernels import reference
from streamsvc_kernels.matrix import Layout

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB = 203  # like the sizes below, no multiple of a vector's width
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 110,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": None,
    "bos_token_id": None,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

ARCHITECTURES = {
    "llama": ("llama", {"num_key_value_heads": 6}),
    "llama-biased-linear-rope": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "llama3-tied": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "mistral-sliding": ("mistral", {"sliding_window": 21, "head_dim": 40}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": _YARN}),
    "qwen2-half-sliding": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
    "smollm3-sliding-odd-width": (
        "smollm3",
        {
            "no_rope_layers": [0, 1],
            "use_sliding_window": True,
            "sliding_window": 19,
            "intermediate_size": 109,
            "pad_token_id": None,
        },
    ),
    "llama-yarn-top-level": (
        "llama",
        {"original_max_position_embeddings": 32, "rope_parameters": {"rope_type": "yarn", "factor": 16.0}},
    ),
    "qwen3-yarn-tuned": (
        "qwen3",
        {
            "head_dim": 16,
            "rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False},
        },
    ),
}


def write_checkpoint(folder, name, shard_size="100KB"):
    kind, options = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | options)).eval()
    with torch.no_grad():  # large enough that attention is sharp, and that every norm and bias matters
        for key, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in key else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if "original_max_position_embeddings" in options:  # saving copies it into `rope_parameters`
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]["original_max_position_embeddings"]
        (folder / "config.json").write_text(json.dumps(config))
    return model


def load_runner(folder, **options):
    """On a GPU if there is one, through its graphs."""
    reports = []
    engine = load_engine(
        folder, EngineOptions(**{"max_running": 8, "max_model_len": 400} | options), reports.append
    )
    assert not [report for report in reports if report.warning]
    return engine.runner


def load_model(folder, dtype=torch.float32, device=DEVICE):
    """In the layout that the reference and Triton take."""
    config = parse_config(read_config_file(folder, trust_remote_code=False))
    weights = WeightReader(SafetensorsCheckpoint(folder), dtype, device, Layout.ROWS)
    return build_model(config, weights, max_len=400)


def tensor_runner(model, ops=reference):
    """The runner that CUDA uses, with no graphs."""
    capacity = Capacity(max_running=8, pages=200, max_len=model.max_len)
    return TensorRunner(model, ops, model.allocate_caches(capacity.pages), capacity)


def engine_over(runner, *, budget=256, pages=None, overlap=False):
    """A fresh engine, with an empty prefix cache."""
    engine = Engine(runner, budget, overlap=overlap)
    if pages:
        engine.scheduler = type(engine.scheduler)(
            pages, runner.capacity.max_running, budget, prefix_cache=runner.shares_pages
        )
    return engine


def run(engine, prompts, count, sampling=None, stop_ids=()):
    """The tokens of each prompt, and its last output."""
    samplings = sampling if isinstance(sampling, list) else [sampling or Sampling()] * len(prompts)
    for id, (prompt, wish) in enumerate(zip(prompts, samplings, strict=True)):
        engine.add(id, Job(prompt, count, frozenset(stop_ids), wish))
    tokens, last = [[] for _ in prompts], [None] * len(prompts)
    while engine.busy:
        for id, output in engine.step().items():
            tokens[id] += output.token_ids
            last[id] = output
    return tokens, last


def greedy(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
        **options,
    )
    return out[0, len(prompt) :].tolist()
