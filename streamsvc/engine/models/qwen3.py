"""Qwen3: Llama with an RMS norm on each head's query and key, and Qwen2's windows."""

from dataclasses import replace

from streamsvc.engine.models.blocks.attention import AttentionOptions
from streamsvc.engine.models.config import Count
from streamsvc.engine.models.llama import Llama
from streamsvc.engine.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True, kw_only=True):
    head_dim: Count | None = 128


class Qwen3(Llama):
    config_type = Qwen3Config

    def attention_options(self, layer: int) -> AttentionOptions:
        return replace(super().attention_options(layer), qk_norm_eps=self.config.rms_norm_eps)
