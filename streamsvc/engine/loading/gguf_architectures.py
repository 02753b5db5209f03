"""How llama.cpp's converter writes each architecture that the engine has. A new one needs an entry here."""

from collections.abc import Mapping
from typing import NamedTuple

from streamsvc.engine.loading.config_file import USE_UPSTREAM
from streamsvc.gguf.header import GgufHeader
from streamsvc.protocol.errors import LoadError

# transformers' name for each of GGUF's, without `.weight` or `.bias`. `{}` is a layer's number.
_LLAMA_TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}

# The config key for each metadata key, which follows the architecture's name.
_LLAMA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


class Architecture(NamedTuple):
    model_type: str
    tensor_names: Mapping[str, str] = _LLAMA_TENSORS
    config_keys: Mapping[str, str] = _LLAMA_KEYS
    # In each head of Q and K, the converter has put the two rows that RoPE rotates together side by side.
    permutes_heads: bool = False


_ARCHITECTURES = {  # by `general.architecture`
    "llama": Architecture("llama", permutes_heads=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "smollm3": Architecture("smollm3", permutes_heads=True),
}

# Mistral's files are called llama too. Only a sliding window tells them apart.
_MISTRAL = Architecture(
    "mistral", config_keys=_LLAMA_KEYS | {"attention.sliding_window": "sliding_window"}, permutes_heads=True
)


def architecture_of(header: GgufHeader) -> Architecture:
    name = header.require("general.architecture", str)
    if name not in _ARCHITECTURES:
        raise LoadError(
            f"{header.file} has the architecture {name!r}, and from GGUF streamsvc runs only"
            f" {', '.join(_ARCHITECTURES)}. {USE_UPSTREAM}"
        )
    window = header.get("llama.attention.sliding_window", int)
    return _MISTRAL if window else _ARCHITECTURES[name]
