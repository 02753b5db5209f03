"""Makes random weights in the dimensions of published models, for benchmarks that run offline.

`python -m loadtest.benchmarks.shapes 0.6B FOLDER` writes a checkpoint. Add Qwen3's tokenizer files to it.
"""

import argparse
from typing import Any

import torch

_QWEN3_COMMON = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1_000_000,
}

# Each shape is the content of a config.json.
QWEN3 = {
    "0.6B": {
        **_QWEN3_COMMON,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "8B": {
        **_QWEN3_COMMON,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
}
TINY = {
    **_QWEN3_COMMON,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
    "vocab_size": 1024,
    "head_dim": 16,
}


class RandomCheckpoint:
    """A checkpoint that makes up, on the device, whichever tensor it is asked for."""

    names = ()

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.bytes_by_name: dict[str, int] = {}

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        self.bytes_by_name[name] = tensor.nbytes
        return tensor.normal_(mean=1.0 if "norm" in name else 0.0, std=0.02)


def transformers_model(shape: dict[str, Any], device: torch.device, **options: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**shape)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=QWEN3)
    parser.add_argument("folder")
    args = parser.parse_args()
    transformers_model(QWEN3[args.shape], torch.device("cpu")).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
