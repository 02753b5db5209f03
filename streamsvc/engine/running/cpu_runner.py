"""A runner whose steps are one compiled call each, as they are one graph on CUDA."""

from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from streamsvc.engine.models.llama import Batch, Decoder
from streamsvc.engine.running.runner import Runner
from streamsvc_kernels.cpu import or_empty, step
from streamsvc_kernels.cpu.numbers import Array, as_array
from streamsvc_kernels.cpu.tiles import staging_like
from streamsvc_kernels.ops import Linear


class CpuRunner(Runner):
    def __init__(self, decoder: Decoder, cache: Tensor, seats: int) -> None:
        super().__init__(decoder, cache, seats)
        self._arrays, self._threads = _arrays_of(self), numba.get_num_threads()
        for size in self.buckets:
            self.steps[size, "whole"] = partial(step.decode, self._arrays, size, size, self._threads)
            self.steps[size, "forward"] = partial(step.decode, self._arrays, size, 0, self._threads)

    def _mixed_logits(self, batch: Batch, rows: Tensor) -> Tensor:
        assert batch.query_starts is not None
        starts = torch.cat([torch.arange(batch.decodes).int(), batch.decodes + batch.query_starts])
        parts = batch.tokens, batch.positions, batch.slot_mapping, batch.block_tables, starts, rows
        step.run(self._arrays, step.Batch._make(map(as_array, parts)), 0, self._threads)
        return self.logits[: len(rows)]


def _arrays_of(runner: Runner) -> step.Step:
    config, weights = runner.decoder.config, runner.decoder.weights
    layers = weights.layers

    def pair(linear: Linear) -> tuple[Array, Array]:
        return as_array(linear.weight), or_empty(linear.bias, weights.norm, config.layers)

    return step.Step._make(
        [
            *map(as_array, (weights.embedding, layers.attention_norm)),
            *pair(layers.qkv),
            or_empty(layers.qk_norm, weights.norm, config.layers, 2),
            *pair(layers.output),
            as_array(layers.mlp_norm),
            *pair(layers.gate_up),
            *pair(layers.down),
            *map(as_array, (weights.norm, weights.head, runner.decoder.rotations)),
            np.array(config.windows),
            config.eps,
            *map(as_array, (runner.cache, runner.block_tables, runner.last_tokens, *runner.sampling)),
            *map(as_array, (runner.rows, runner.logits, runner.tokens)),
            staging_like(as_array(weights.norm)),
        ]
    )
