"""SmolLM3: Llama in which every fourth layer has no position embedding."""

from dataclasses import replace
from typing import ClassVar

from streamsvc.engine.models.blocks.attention import AttentionOptions
from streamsvc.engine.models.config import Count
from streamsvc.engine.models.llama import Llama, LlamaConfig
from streamsvc.protocol.errors import LoadError


class SmolLM3Config(LlamaConfig, frozen=True, kw_only=True):
    IGNORED: ClassVar = LlamaConfig.IGNORED | {"max_window_layers"}

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    rope_theta: float = 2_000_000.0
    tie_word_embeddings: bool = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 where a layer has RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: int | None = None

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[layer])

    def sliding_window_of(self, layer: int) -> int | None:
        slides = (
            self.layer_types[layer] == "sliding_attention" if self.layer_types else not self.has_rope(layer)
        )
        return self.sliding_window if self.use_sliding_window and slides else None

    def check(self) -> None:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise LoadError("no_rope_layers doesn't have an entry for each of num_hidden_layers")
        super().check()


class SmolLM3(Llama):
    config_type = SmolLM3Config
    config: SmolLM3Config

    def attention_options(self, layer: int) -> AttentionOptions:
        options = super().attention_options(layer)
        return options if self.config.has_rope(layer) else replace(options, rotations=None)
