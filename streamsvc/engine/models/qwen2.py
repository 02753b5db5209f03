"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and a window in its later layers."""

from dataclasses import replace
from typing import ClassVar

from streamsvc.engine.models.blocks.attention import AttentionOptions
from streamsvc.engine.models.config import Count
from streamsvc.engine.models.llama import Llama, LlamaConfig


class Qwen2Config(LlamaConfig, frozen=True, kw_only=True):
    FIXED: ClassVar = LlamaConfig.FIXED | {"mlp_bias": (False,), "use_mrope": (False,)}

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first layer that slides, unless `layer_types` says which do

    def sliding_window_of(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2(Llama):
    config_type = Qwen2Config

    def attention_options(self, layer: int) -> AttentionOptions:
        return replace(super().attention_options(layer), qkv_bias=True, output_bias=False)
