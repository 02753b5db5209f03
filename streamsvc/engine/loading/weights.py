"""The decoder's weights: stacked by layer, with projections that share an input fused, from safetensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from streamsvc.engine.models.config import ModelConfig
from streamsvc.protocol.errors import LoadError
from streamsvc_kernels import panels
from streamsvc_kernels.ops import Layers, Linear


class Weights(NamedTuple):
    embedding: Tensor
    layers: Layers
    norm: Tensor
    head: Tensor
    packed: bool = False  # the matrices are in the layout of `panels`

    def in_layout(self, *, packed: bool) -> "Weights":
        """Packing is done in place, so that a model is held once: use only the result afterwards."""
        if packed == self.packed:
            return self
        convert = panels.pack if packed else panels.unpacked
        embedding = convert(self.embedding)
        head = embedding if self.head is self.embedding else convert(self.head)
        layers = (Linear(convert(p.weight), p.bias) if isinstance(p, Linear) else p for p in self.layers)
        return Weights(embedding, Layers._make(layers), self.norm, head, packed)

    def embed(self, tokens: Tensor) -> Tensor:
        return panels.rows(self.embedding, tokens) if self.packed else self.embedding.index_select(0, tokens)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def empty_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Weights:
    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def linear(outputs: int, inputs: int, bias: bool) -> Linear:
        return Linear(empty(depth, outputs, inputs), empty(depth, outputs) if bias else None)

    depth, hidden, size = config.layers, config.hidden_size, config.head_size
    layers = Layers(
        attention_norm=empty(depth, hidden),
        qkv=linear((config.heads + 2 * config.kv_heads) * size, hidden, config.qkv_bias),
        qk_norm=empty(depth, 2, size) if config.qk_norm else None,
        output=linear(hidden, config.heads * size, config.output_bias),
        mlp_norm=empty(depth, hidden),
        gate_up=linear(2 * config.inner_size, hidden, config.mlp_bias),
        down=linear(hidden, config.inner_size, config.mlp_bias),
    )
    embedding = empty(config.vocab_size, hidden)
    head = embedding if config.tied_embeddings else empty(config.vocab_size, hidden)
    return Weights(embedding, layers, empty(hidden), head)


def named_parts(config: ModelConfig, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a checkpoint, as a view of the place that it is loaded into."""
    yield "model.embed_tokens.weight", weights.embedding
    yield "model.norm.weight", weights.norm
    if not config.tied_embeddings:
        yield "lm_head.weight", weights.head
    layers, hidden, inner = weights.layers, config.hidden_size, config.inner_size
    q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
    fused = [
        (layers.qkv, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}),
        (layers.output, {"self_attn.o_proj": hidden}),
        (layers.gate_up, {"mlp.gate_proj": inner, "mlp.up_proj": inner}),
        (layers.down, {"mlp.down_proj": hidden}),
    ]
    for n in range(config.layers):
        prefix = f"model.layers.{n}"
        yield f"{prefix}.input_layernorm.weight", layers.attention_norm[n]
        yield f"{prefix}.post_attention_layernorm.weight", layers.mlp_norm[n]
        if layers.qk_norm is not None:
            yield f"{prefix}.self_attn.q_norm.weight", layers.qk_norm[n, 0]
            yield f"{prefix}.self_attn.k_norm.weight", layers.qk_norm[n, 1]
        for linear, sizes in fused:
            for kind, stack in linear._asdict().items():
                if stack is not None:
                    for name, part in zip(sizes, stack[n].split(list(sizes.values())), strict=True):
                        yield f"{prefix}.{name}.{kind}", part


def load_weights(folder: Path, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> Weights:
    weights = empty_weights(config, dtype, device)
    wanted = dict(named_parts(config, weights))
    for name, tensor in _stored_tensors(folder):
        if name == "lm_head.weight" and config.tied_embeddings:
            # As in transformers, a head that is stored beside the embedding wins over the tie.
            weights = weights._replace(head=torch.empty_like(weights.embedding))
            wanted[name] = weights.head
        if (place := wanted.pop(name, None)) is None:
            if name.endswith("rotary_emb.inv_freq"):  # old checkpoints store this derived table
                continue
            raise LoadError(f"the checkpoint has the tensor {name}, which its config doesn't call for")
        if place.shape != tensor.shape:
            raise LoadError(
                f"{name} has the shape {list(tensor.shape)}; the config implies {list(place.shape)}"
            )
        place.copy_(tensor)
    if wanted:
        raise LoadError(f"the checkpoint lacks the tensor {next(iter(wanted))}")
    if weights.head is not weights.embedding and torch.equal(weights.head, weights.embedding):
        return weights._replace(head=weights.embedding)
    return weights


def _stored_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    index = folder / "model.safetensors.index.json"
    try:
        files = {"model.safetensors"}
        if index.exists():
            files = set(msgspec.json.decode(index.read_bytes(), type=_Index).weight_map.values())
        for file in sorted(files):
            with safe_open(folder / file, framework="pt") as shard:
                for name in shard.keys():  # noqa: SIM118 (not a dict)
                    yield name, shard.get_tensor(name)
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise LoadError(f"can't read the model's safetensors weights: {error}") from None
