"""Mistral: Llama with no biases, whose layers may all have one sliding window."""

from typing import ClassVar

from streamsvc.engine.models.config import Count
from streamsvc.engine.models.llama import Llama, LlamaConfig


class MistralConfig(LlamaConfig, frozen=True, kw_only=True):
    FIXED: ClassVar = LlamaConfig.FIXED | {"attention_bias": (False,), "mlp_bias": (False,)}

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096

    def sliding_window_of(self, layer: int) -> int | None:
        return self.sliding_window


class Mistral(Llama):
    config_type = MistralConfig
