"""Random weights in the dimensions of published models.

`python -m loadtest.benchmarks.shapes 0.6B FOLDER` writes a checkpoint. Add Qwen3's tokenizer files to it.
"""

import argparse
from typing import Any

import torch

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1_000_000,
}
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "tie_word_embeddings",
)

QWEN3 = {
    "0.6B": _QWEN3 | dict(zip(_SIZES, (1024, 3072, 28, 16, True), strict=True)),
    "8B": _QWEN3 | dict(zip(_SIZES, (4096, 12288, 36, 32, False), strict=True)),
}
TINY = _QWEN3 | dict(zip(_SIZES, (64, 128, 2, 8, True), strict=True)) | {"vocab_size": 1024, "head_dim": 16}


class RandomCheckpoint:
    """Has whichever tensor it is asked for, made on the device."""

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

    with device:
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**shape), dtype=torch.bfloat16, **options
        ).eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=QWEN3)
    parser.add_argument("folder")
    args = parser.parse_args()
    transformers_model(QWEN3[args.shape], torch.device("cpu")).save_pretrained(args.folder)
