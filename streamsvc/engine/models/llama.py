"""One decoder for Llama, Mistral, Qwen2 and Qwen3, over any implementation of the operations."""

from typing import NamedTuple

import torch
from torch import Tensor

from streamsvc.engine.loading.weights import Weights
from streamsvc.engine.models.config import ModelConfig
from streamsvc.engine.models.rope import rotation_table
from streamsvc_kernels.ops import PAGE_SIZE, Linear, Ops


class Batch(NamedTuple):
    """T tokens of B sequences. Decoding sequences come first, one token each; then chunks of prompts."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slot_mapping: Tensor  # [T]
    block_tables: Tensor  # [B, pages]
    lengths: Tensor  # [B], these tokens included
    decodes: int
    query_starts: Tensor | None = None  # [chunks + 1], counted from the first chunk
    max_query_len: int = 0


class Decoder:
    def __init__(self, config: ModelConfig, weights: Weights, ops: Ops, max_len: int) -> None:
        self.config, self.ops, self.max_len = config, ops, max_len
        self.weights = weights.in_layout(packed=ops.PACKED)
        self.rotations = rotation_table(config.rope, config.head_size, max_len).to(weights.norm.device)

    def empty_cache(self, pages: int) -> Tensor:
        """Left uninitialised: on the CPU, a page then costs no memory until it is used."""
        config = self.config
        return self.weights.norm.new_empty(
            config.layers, 2, pages, config.kv_heads, PAGE_SIZE, config.head_size
        )

    def logits(self, batch: Batch, cache: Tensor, rows: Tensor | None = None) -> Tensor:
        """Store the batch's keys and values in `cache`, and return the logits that follow `rows` (or all)."""
        x = self.weights.embed(batch.tokens)
        residual = torch.zeros_like(x)
        x = self._layers(x, residual, batch, cache)
        if rows is not None:
            x, residual = x[rows], residual[rows]
        x = self.ops.add_rms_norm(x, residual, self.weights.norm, self.config.eps)
        return self.ops.linear(x, self.weights.head, None)

    def _layers(self, x: Tensor, residual: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Each block's output is added to `residual` by the norm that follows it."""
        ops, layers, eps = self.ops, self.weights.layers, self.config.eps

        def project(x: Tensor, linear: Linear, n: int) -> Tensor:
            return ops.linear(x, linear.weight[n], None if linear.bias is None else linear.bias[n])

        for n, (keys, values) in enumerate(cache):
            qkv = project(ops.add_rms_norm(x, residual, layers.attention_norm[n], eps), layers.qkv, n)
            qk_norm = None if layers.qk_norm is None else layers.qk_norm[n]
            q = ops.rope_and_store(
                qkv, qk_norm, eps, self.rotations, batch.positions, batch.slot_mapping, keys, values
            )
            x = project(self._attend(q, keys, values, batch, self.config.windows[n]), layers.output, n)
            gate_up = project(ops.add_rms_norm(x, residual, layers.mlp_norm[n], eps), layers.gate_up, n)
            x = project(ops.silu_mul(gate_up), layers.down, n)
        return x

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, batch: Batch, window: int) -> Tensor:
        out, n, tables, lengths = torch.empty_like(q), batch.decodes, batch.block_tables, batch.lengths
        if n:
            self.ops.decode_attention(q[:n], keys, values, tables[:n], lengths[:n], window, out[:n])
        if batch.query_starts is not None:
            queries = batch.query_starts, batch.max_query_len
            self.ops.prefill_attention(
                q[n:], keys, values, tables[n:], lengths[n:], *queries, window, out[n:]
            )
        return out.flatten(1)
